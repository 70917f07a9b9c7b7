// RUN: rabbet-opt %s --split-input-file --verify-diagnostics

!t = tensor<4xf32>
func.func @main(%x: !t) -> !t {
  // expected-error @below {{[tiled.updates] it has no result, or the last ones are not those of updates}}
  %y = rabbet.tiled "k"(%x) {updates = array<i64: 1>} : (!t) -> !t {
  ^bb0(%in: !rabbet.buffer<!t>):
  }
  return %y : !t
}

// -----

!t = tensor<4xf32>
func.func @main(%x: !t) -> !t {
  // expected-error @below {{[tiled.arguments] the body takes}}
  %y = rabbet.tiled "k"(%x) : (!t) -> !t {
  ^bb0(%in: !rabbet.buffer<!t>):
  }
  return %y : !t
}

// -----

func.func @main() {
  // expected-error @below {{[tiled.placement] it is not among the loops of a kernel}}
  %local = rabbet.local : !rabbet.buffer<tensor<4xf32>>
  return
}

// -----

!t = tensor<4xf32>
func.func @main() -> !t {
  %y = rabbet.tiled "outer"() : () -> !t {
  ^bb0(%out: !rabbet.buffer<!t>):
    // expected-error @below {{[tiled.placement] one kernel is inside another}}
    %z = rabbet.tiled "inner"() : () -> !t {
    ^bb0(%other: !rabbet.buffer<!t>):
    }
  }
  return %y : !t
}

// -----

!t = tensor<4xf32>
func.func @main() -> !t {
  %y = rabbet.tiled "k"() : () -> !t {
  ^bb0(%out: !rabbet.buffer<!t>):
    rabbet.tiles "i", "n" of <4> {
      // expected-error @below {{[loop.symbols] a symbol is empty, is not UTF-8, or is already bound}}
      rabbet.steps "j", "n" of <4> {}
    }
  }
  return %y : !t
}

// -----

!t = tensor<?xf32, #rabbet.shape<[n]>>
func.func @main(%x: !t) -> !t {
  %y = rabbet.tiled "k"() : () -> !t {
  ^bb0(%out: !rabbet.buffer<!t>):
    // expected-error @below {{[loop.symbols] the symbol n is already bound}}
    rabbet.tiles "i", "n" of <4> {}
  }
  return %y : !t
}

// -----

!t = tensor<4xf32>
func.func @main() -> !t {
  %y = rabbet.tiled "k"() : () -> !t {
  ^bb0(%out: !rabbet.buffer<!t>):
    rabbet.steps "i", "n" of <4> {}
    // expected-error @below {{[op.unbound-symbol] nothing binds the symbol i}}
    %x = rabbet.read %out at <[i]> by [1] : !rabbet.buffer<!t> -> tensor<1xf32>
  }
  return %y : !t
}

// -----

!t = tensor<4xf32>
func.func @main() -> !t {
  %y = rabbet.tiled "k"() : () -> !t {
  ^bb0(%out: !rabbet.buffer<!t>):
    // expected-error @below {{[loop.step] a tile cannot have the size 0}}
    rabbet.tiles "i", "n" of <4> by 0 {}
  }
  return %y : !t
}

// -----

!t = tensor<4xf32>
func.func @main() -> !t {
  %y = rabbet.tiled "k"() : () -> !t {
  ^bb0(%out: !rabbet.buffer<!t>):
    // expected-error @below {{[access.rank] its tensor, starts and strides must have the buffer's rank, 1}}
    %x = rabbet.read %out at <[0, 0]> by [1] : !rabbet.buffer<!t> -> !t
  }
  return %y : !t
}

// -----

!t = tensor<4xf32>
func.func @main() -> !t {
  %y = rabbet.tiled "k"() : () -> !t {
  ^bb0(%out: !rabbet.buffer<!t>):
    // expected-error @below {{[access.strides] it has the stride -1}}
    %x = rabbet.read %out at <[3]> by [-1] : !rabbet.buffer<!t> -> !t
  }
  return %y : !t
}

// -----

!t = tensor<4xf32>
func.func @main() -> !t {
  %y = rabbet.tiled "k"() : () -> !t {
  ^bb0(%out: !rabbet.buffer<!t>):
    // expected-error @below {{[access.dtype] the tile is f16, but the buffer holds f32}}
    %x = rabbet.read %out at <[0]> by [1] : !rabbet.buffer<!t> -> tensor<4xf16>
  }
  return %y : !t
}

// -----

!t = tensor<4xf32>
func.func @main(%x: !t) -> !t {
  %y = rabbet.tiled "k"(%x) : (!t) -> !t {
  ^bb0(%in: !rabbet.buffer<!t>, %out: !rabbet.buffer<!t>):
    %zeros = rabbet.read %out at <[0]> by [1] : !rabbet.buffer<!t> -> !t
    // expected-error @below {{[write.writable] it writes to argument 0, which is read-only}}
    rabbet.write %zeros to %in at <[0]> by [1] : !t to !rabbet.buffer<!t>
  }
  return %y : !t
}
