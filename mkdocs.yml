site_name: asyncpipe
theme:
  font: false  # it would be fetched from another site
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  icon: {logo: lucide/workflow}
use_directory_urls: false

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - How pipelines behave: basics.md
      - Coming from another library: migrating.md
  - Prepare data:
      - Read files: reading.md
      - Batch, shuffle and mix: operators.md
      - Decode images: images.md
      - Cache slow work: caching.md
      - Stop and resume: resuming.md
  - Train a model:
      - On tables: tables.md
      - With PyTorch: training.md
      - With Lightning, Hugging Face, Keras or JAX: trainers.md
      - From shards, on many ranks: shards.md
  - Run a job:
      - Write files exactly once: writing.md
      - Call a rate-limited API: apis.md
      - Use databases and queues: databases.md
  - Serve:
      - Work inside a server: servers.md
      - Stream a dataset to clients: services.md
  - Make it fast:
      - Speed and benchmarks: performance.md
      - Run calls in parallel: parallelism.md
      - Find the bottleneck: tuning.md
      - Use worker processes: processes.md
      - Use many machines: cluster.md
  - Reference:
      - All public names: reference.md
      - Sources: reference/sources.md
      - Dataset: reference/dataset.md
      - Iterators, settings and errors: reference/running.md
      - Other modules: reference/modules.md
      - The tuner's model: reference/autotune.md
      - Limits: limits.md
      - Stored formats: formats.md
      - Architecture: architecture.md

extra_css: [style.css]

markdown_extensions:
  - tables
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 2
            show_root_heading: true
            show_source: false
            show_bases: false
            show_overloads: false
            inherited_members: true
            members_order: alphabetical
            filters: ["!^_"]
            separate_signature: true
            line_length: 90
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            extensions: [docs/doctests.py]

exclude_docs: "*.py\n__pycache__"
