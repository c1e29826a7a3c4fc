"""`interleave`, `parallel_interleave` and `flat_map`, which is an interleave with a cycle of one.

A user's function turns each element of the *outer input* into an *input*: a list, or an inner dataset. The *cycle*
holds `cycle_length` inputs, which take *turns* of `block_length` elements. An input that is exhausted when its turn
comes loses that turn, and the next input replaces it.

Deciding the order is kept apart from waiting for elements, which is why parallelism cannot change the order. Read:

1. `slot`: a `Slot` is one input, with a queue of the elements that have been read from it.
2. `cycle`: the `Cycle` takes elements from those queues in turn, and stops at the first turn that would have to wait.
3. `fillers`: a filler calls the cycle, and fills the queues when it stops. `SequentialFiller` reads only the slot whose
   turn it is. `ParallelFiller` has a task for each slot, which keeps its queue filled.
4. `node`: the arguments, the schema of the state, and the stage that puts these parts together.

With `executor=`, the function and its inner datasets run in `workers`, and a slot reads a local proxy instead. `lost`
deals with an input that keeps killing its worker.

A mark holds no elements. It holds the outer input's mark at the oldest input in the cycle, whose turn it is, and how
far each input has got. A restore reads those outer elements again, calls the function on them, and opens each inner
dataset at its own mark. Two replay logs cover what happened after the mark was taken. One has the jumps of a sloppy
interleave. The other has the first mark of each later input, through which a state reaches that input's own logs.
"""
