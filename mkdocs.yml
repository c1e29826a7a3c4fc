site_name: asyncpipe
theme:
  name: mkdocs
  highlightjs: false  # it would be fetched from another site
use_directory_urls: false

nav:
  - Start: index.md
  - Guide:
      - reading.md
      - images.md
      - operators.md
      - parallelism.md
      - processes.md
      - tuning.md
      - resuming.md
      - caching.md
      - writing.md
      - databases.md
      - apis.md
      - training.md
      - trainers.md
      - shards.md
      - servers.md
      - services.md
      - cluster.md
  - performance.md
  - Reference:
      - reference.md
      - migrating.md
      - limits.md
      - formats.md
  - architecture.md

extra_css: [style.css]

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight: {noclasses: true, pygments_style: default}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_overloads: false
            inherited_members: true
            members_order: source
            filters: ["!^_"]
            separate_signature: true
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            extensions: [docs/doctests.py]

exclude_docs: "*.py\n__pycache__"
