"""Keras layers whose rows, and the rule that updates them, are on paramd daemons.

To Keras, a table is a variable. A layer has a small stand-in for each of its tables, whose gradient is the
IndexedSlices that a local embedding would get. So loss scaling, clipping and the strategies treat it as they treat a
local one. Only the optimizer's last step is taken out of its hands, and becomes one push.

    layers      the public layers
    features    ids to keys, and rows to results
    lookup      keys to rows, with a gradient for the stand-ins
    stand_in    the variable, which does what a program asks of it or refuses it
    optimizers  the hooks on each kind of optimizer; rules checks its options and rate, and update pushes
    weights     a table as an array for get_weights, and in Keras's own files
    config      a table in a layer's config
    versions    Keras 2 and Keras 3, which may both be in the process
"""
