"""A call on a GPU as data: a program of allocations, launches and all-reduces.

`ops` is that data. A norm's steps `emit` it once for each kind of call, whatever its sizes.
`interpreter` runs it in Python, and `syncnorm/_native` in C++. Neither knows any norm.
"""
