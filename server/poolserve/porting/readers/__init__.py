"""One package per model format. Each exports `read_model`, which returns a `common.Model`.

common      the result: pooling nodes, each with the ops next to it
steps       the pad, slice, gather and scale ops
dataflow    the graph that a reader builds, and its analysis
shapes      shape arithmetic with unknown sizes
archives    bounded reading of zip archives
loading     the reader for a path or a module, and the errors of all readers

A reader is imported only where it is used: it may depend on the optional package for its format.
"""
