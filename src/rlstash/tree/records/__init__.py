"""Long containers of small things, such as a replay's transitions, stored by columns.

A column holds like values: all the rewards, say, or all the rows that they belong to. Its bytes are cut into pages by
their content, so a deque that has turned has the same pages but for its ends. docs/format-tree.md has the encoding.

    Saving     choosing.py picks containers, splitter.py makes columns, and recorder.py ties them to the rest.
    Reading    cells.py shows any value as the node that it would have been, so that paths and parts work as ever.
    Restoring  builder.py plans whole columns, and making.py makes them. in_use.py finds the target's items to fill.
"""
