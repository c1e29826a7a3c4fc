"""`block_shuffle`: an order of an index's records that mixes well, and can be read in long ranges.

The records are cut into *blocks* of neighbours, and the blocks are permuted into one *sequence*. That is divided into
equally long *lanes*, and position p comes from lane p mod `lanes`. A lane is read a *window* at a time, and each window
is shuffled. So consecutive elements come from as many places as there are lanes, and a rank whose number divides that
of the lanes reads only its own.

- `order`: which record is at which position. It can never change.
- `lanes`: loads the windows that some positions need, and gives their records in turn.
- `node`: the arguments, and the stage that hands the source that way of reading.
"""
