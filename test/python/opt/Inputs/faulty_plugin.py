from rabbet import passes


@passes.pattern("rabbet.exp")
def keep_result(op):
    return op.result
