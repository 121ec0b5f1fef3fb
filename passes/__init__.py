"""The compiler.

    capture  -> detect -> graph_rewrite               a traced graph
                       -> source -> attach -> verify  an ordinary module
                          recompute                   the groups of either
    backend  -> fuse   -> Inductor                    under torch.compile

`convert` runs the first part in order. `scheduler` partitions the result.
"""
