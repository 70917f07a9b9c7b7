"""Building scalar and vector IR from Python, so that an emitter reads like the code it emits."""
