class tgemm:
    def mm(inp, weights, bias=None, otype=None):
        return globals()["gemm_a16w16"](inp, weights, bias=bias, otype=otype, scale_a=None)
