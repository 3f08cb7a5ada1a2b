"""Runs any norm that describes itself as a `Norm`, and knows none of them.

A call goes down through `route`, `autograd` and `plan` to a `program`, which `interpreter` or
`native` runs. Its tensors pass the `gate` on the way. Under a compiler, `ops` stands in the graph.
"""
