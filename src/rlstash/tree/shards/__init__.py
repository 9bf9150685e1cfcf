"""Sharded arrays as stored: each rank's structure has the boxes that it held. docs/format-tree.md has the node.

placing.py  says which box each piece of a target needs.
reading.py  gives any box of a stored array a blob number, so that it reads as an ordinary array does.
finding.py  finds the stored boxes that cover it, on other ranks if it must.
copying.py  reads from those only the bytes that are wanted.
loading.py  reads some pieces of arrays as plain data, for `load_weights`.
fetching.py reads the parts of an object's state that another rank held whole.
"""
