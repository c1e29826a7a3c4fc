"""Pipelines in PyTorch training loops."""

# The modules, which are private:
#
#   loader      `Loader`, the `DataLoader` that users see, with `arguments` for its attributes
#   reader      begins its passes and saves them, with `epochs` to count them and `states` for the format
#   feeders     what it reads: a pipeline, or a torch dataset
#   transfer    the stages after that pipeline, which make tensors and move them; `timeout` bounds the wait for them
#   fits        what it does when Lightning calls it
#
# For a torch dataset:
#
#   recipe      builds its pipeline
#   sources     reads a sampler or an iterable dataset
#   fetch       makes one batch of a map-style dataset
#   requests    the stages that ask workers for batches, which `worker` makes
#   set_epoch   passes the epoch on
#   own_state   saves its `state_dict()`, and `generators` the states of random generators

from asyncpipe.torch.loader import Loader
from asyncpipe.torch.ranks import gather_state

__all__ = ["Loader", "gather_state"]
