// RUN: rabbet-opt %s --split-input-file --verify-diagnostics

// Symbolic extents are checked as strictly as constant ones.

func.func @seq_against_batch(%a: tensor<?xf32, #rabbet.shape<[seq]>>, %b: tensor<?xf32, #rabbet.shape<[batch]>>) {
  // expected-error @+1 {{[elementwise.same-shape] the shapes [seq] and [batch] differ}}
  %0 = rabbet.add %a, %b : tensor<?xf32, #rabbet.shape<[seq]>>, tensor<?xf32, #rabbet.shape<[batch]>>
  return
}

// -----

func.func @seq_against_384(%a: tensor<2x?xf32, #rabbet.shape<[2, seq]>>, %b: tensor<384x2xf32>) {
  // expected-error @+1 {{[matmul.contracting-dims] lhs has seq columns, but rhs has 384 rows}}
  %0 = rabbet.matmul %a, %b : tensor<2x?xf32, #rabbet.shape<[2, seq]>>, tensor<384x2xf32>
  return
}

// -----

func.func @a_symbol_need_not_be_one(%a: tensor<?xf32, #rabbet.shape<[n]>>) {
  // expected-error @+1 {{[broadcast.extents] it cannot broadcast [n] to [4], as n is not 4}}
  %0 = rabbet.broadcast %a {shape = [4]} : tensor<?xf32, #rabbet.shape<[n]>>
  return
}

// -----

func.func @a_symbol_need_not_be_even(%a: tensor<?xf32, #rabbet.shape<[n]>>) {
  // expected-error @+1 {{[reshape.element-count] [n] has n elements, but [n floordiv 2, 2] has 2 * (n floordiv 2)}}
  %0 = rabbet.reshape %a {shape = [n floordiv 2, 2]} : tensor<?xf32, #rabbet.shape<[n]>>
  return
}

// -----

func.func @slice_is_always_too_long(%a: tensor<?xf32, #rabbet.shape<[n]>>) {
  // expected-error @+1 {{[slice.bounds] n + 1 elements from 0, 1 apart, do not fit in an extent of n}}
  %0 = rabbet.slice %a {starts = [0], sizes = [n + 1], strides = [1]} : tensor<?xf32, #rabbet.shape<[n]>>
  return
}

// -----

func.func @always_negative(%a: tensor<f32>) {
  // expected-error @+1 {{[op.negative-extent] the shape [-n - 1] has a negative extent}}
  %0 = rabbet.broadcast %a {shape = [-n - 1]} : tensor<f32>
  return
}

// -----

func.func @unbound(%a: tensor<?xf32, #rabbet.shape<[n]>>) {
  // expected-error @+1 {{[op.unbound-symbol] nothing binds the symbol m}}
  %0 = rabbet.broadcast %a {shape = [m, n]} : tensor<?xf32, #rabbet.shape<[n]>>
  return
}

// -----

func.func @bind_of_an_input_symbol(%a: tensor<?xf32, #rabbet.shape<[n]>>, %size: tensor<i64>) {
  // expected-error @+1 {{[bind.fresh] the symbol n is already bound}}
  rabbet.bind %size {symbol = "n"} : tensor<i64>
  return
}

// -----

func.func @bound_twice(%size: tensor<i64>) {
  rabbet.bind %size {symbol = "n"} : tensor<i64>
  // expected-error @+1 {{[bind.fresh] the symbol n is already bound}}
  rabbet.bind %size {symbol = "n"} : tensor<i64>
  return
}

// -----

func.func @unbound_in_a_branch(%p: tensor<i1>) {
  %0 = rabbet.not %p : tensor<i1>
  rabbet.cond %0 : tensor<i1> {
    rabbet.yield
  } else {
    // expected-error @+1 {{[op.unbound-symbol] nothing binds the symbol k}}
    %1 = rabbet.extent {value = (k + 1) floordiv 2}
    rabbet.yield
  }
  return
}

// -----

func.func @half_an_expression() {
  // expected-error @+1 {{expected an extent, such as 3, batch or (n + 1) floordiv 2}}
  %0 = rabbet.extent {value = 1 + ]}
  return
}

// -----

func.func @bounds_too_large_to_check(%a: tensor<?xf32, #rabbet.shape<[n]>>) {
  // expected-error @+1 {{[slice.limit] the bounds of n - 2147483648 elements from 0 would overflow}}
  %0 = rabbet.slice %a {starts = [0], sizes = [n - 2147483648], strides = [2147483648]} : tensor<?xf32, #rabbet.shape<[n]>>
  return
}

// -----

func.func @main(%x: tensor<?xf32, #rabbet.shape<[n[to 512]]>>) {
  // expected-error @+1 {{[op.symbol-range] no input gives the range in n[to 8]}}
  %0 = rabbet.extent {value = n[to 8]} : tensor<i64>
  return
}
