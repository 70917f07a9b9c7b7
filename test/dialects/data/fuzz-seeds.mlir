// Valid programs for the fuzzer to mutate. They return nothing, so that a mutant whose result
// types differ is still valid; the fuzzer then makes every unused value an output.

func.func @main(%x: tensor<3x5xf32>, %y: tensor<3x5xf32>) {
  %0 = rabbet.add %x, %y : tensor<3x5xf32>
  %1 = rabbet.tanh %x : tensor<3x5xf32>
  return
}
// -----
!t = tensor<?x5xi32, #rabbet.shape<[n, 5]>>
func.func @main(%x: !t {rabbet.name = "x"}, %y: !t {rabbet.name = "y"}) {
  %0 = rabbet.div %x, %y : !t
  %1 = rabbet.abs %y : !t
  return
}
// -----
func.func @main(%x: tensor<7xf32>, %y: tensor<7xf32>) {
  %0 = rabbet.compare %x, %y {predicate = "lt"} : tensor<7xf32>
  %1 = rabbet.select %0, %x, %y : tensor<7xi1>, tensor<7xf32>, tensor<7xf32>
  %2 = rabbet.cast %x {dtype = ui8} : tensor<7xf32>
  %3 = rabbet.bitcast %y {dtype = i32} : tensor<7xf32>
  return
}
// -----
func.func @main(%x: tensor<2xf32>) {
  %0 = rabbet.constant dense<[1.5, -2.0]> : tensor<2xf32>
  %1 = rabbet.constant dense_resource<table> : tensor<2xf32>
  %2 = rabbet.mul %0, %1 : tensor<2xf32>
  %3 = rabbet.sub %x, %1 : tensor<2xf32>
  %4 = arith.constant dense<7> : tensor<3x4xi16>
  return
}
{-# dialect_resources: { builtin: { table: "0x040000000000803F00000040" } } #-}
// -----
func.func @main(%x: tensor<?x?xf32, #rabbet.shape<[n, 2 * m + 1]>>) {
  %0 = rabbet.iota {size = n + m, dtype = i32}
  %1 = rabbet.extent {value = (n + 3) floordiv 2}
  rabbet.require {lhs = m, rhs = 9, predicate = "le", message = "too long"}
  return
}
// -----
!t = tensor<?x1x6xf32, #rabbet.shape<[n, 1, 6]>>
func.func @main(%x: !t) {
  %0 = rabbet.broadcast %x {shape = [2, n, 5, 6]} : !t
  %1 = rabbet.reshape %x {shape = [3, 2 * n]} : !t
  return
}
// -----
func.func @main(%x: tensor<4x3x5xf32>) {
  %0 = rabbet.transpose %x {permutation = [2, 0, 1]} : tensor<4x3x5xf32>
  %1 = rabbet.reverse %x {axes = [0, 2]} : tensor<4x3x5xf32>
  return
}
// -----
!t = tensor<?x9xf32, #rabbet.shape<[n, 9]>>
func.func @main(%x: !t) {
  %0 = rabbet.slice %x {starts = [1, 2], sizes = [n - 1, 3], strides = [1, 2]} : !t
  return
}
// -----
!t = tensor<?x4xf32, #rabbet.shape<[n, 4]>>
func.func @main(%x: !t, %fill: tensor<f32>) {
  %0 = rabbet.pad %x, %fill {low = [1, 0], high = [2, n], interior = [0, 1]} : !t, tensor<f32>
  return
}
// -----
!a = tensor<?x4xf32, #rabbet.shape<[n, 4]>>
func.func @main(%x: !a, %y: tensor<3x4xf32>) {
  %0 = rabbet.concat %x, %y, %x {axis = 0} : !a, tensor<3x4xf32>, !a
  return
}
// -----
func.func @main(%x: tensor<3x4x5xf32>, %i: tensor<3x6xi64>) {
  %0 = rabbet.gather %x, %i {batch_dims = 1} : tensor<3x4x5xf32>, tensor<3x6xi64>
  %1 = rabbet.gather %x, %i, %i {batch_dims = 0} : tensor<3x4x5xf32>, tensor<3x6xi64>, tensor<3x6xi64>
  return
}
// -----
func.func @main(%x: tensor<4x5xf32>, %u: tensor<6x5xf32>, %i: tensor<6xi32>) {
  %0 = rabbet.scatter %x, %u, %i {batch_dims = 0, kind = "sum"} : tensor<4x5xf32>, tensor<6x5xf32>, tensor<6xi32>
  return
}
// -----
!t = tensor<?x4x9xf32, #rabbet.shape<[n, 4, 9]>>
func.func @main(%x: !t) {
  %0 = rabbet.reduce %x {kind = "sum", axes = [0, 2]} : !t
  return
}
// -----
func.func @main(%x: tensor<3x9xf32>) {
  %0 = rabbet.arg_reduce %x {kind = "max", axis = 1} : tensor<3x9xf32>
  %1 = rabbet.scan %x {kind = "sum", axis = 0} : tensor<3x9xf32>
  return
}
// -----
!t = tensor<3x?xf32, #rabbet.shape<[3, n]>>
func.func @main(%x: !t) {
  %0:2 = rabbet.sort %x {axis = 1, descending = true} : !t
  return
}
// -----
func.func @main(%x: tensor<3x9xf32>) {
  %0 = rabbet.softmax %x {axis = 1} : tensor<3x9xf32>
  %1 = rabbet.normalize %x {axis = 1, epsilon = 0.5, center = true} : tensor<3x9xf32>
  return
}
// -----
!a = tensor<2x?x5xf32, #rabbet.shape<[2, n, 5]>>
func.func @main(%a: !a, %b: tensor<5x7xf32>) {
  %0 = rabbet.matmul %a, %b : !a, tensor<5x7xf32>
  return
}
// -----
func.func @main(%x: tensor<3x4x9x8xf32>, %w: tensor<6x2x5x1xf32>) {
  %0 = rabbet.conv %x, %w {strides = [2, 1], dilations = [1, 3], groups = 2, channels_last = false} : tensor<3x4x9x8xf32>, tensor<6x2x5x1xf32>
  return
}
// -----
!t = tensor<2x?x4xf32, #rabbet.shape<[2, n, 4]>>
func.func @main(%x: !t, %w: tensor<5x4x3xf32>) {
  %0 = rabbet.conv %x, %w {strides = [1], dilations = [1], groups = 1, channels_last = true} : !t, tensor<5x4x3xf32>
  return
}
// -----
!t = tensor<?x9xf32, #rabbet.shape<[n, 9]>>
func.func @main(%x: !t) {
  %0 = rabbet.pool %x {kind = "max", window = [1, 3], strides = [1, 2], dilations = [1, 2]} : !t
  return
}
// -----
!q = tensor<1x4x?x8xf32, #rabbet.shape<[1, 4, n, 8]>>
func.func @main(%q: !q, %k: tensor<1x2x7x8xf32>, %v: tensor<1x2x7x3xf32>) {
  %0 = rabbet.attention %q, %k, %v {scale = 0.5, causal_offset = 5 - n, zero_masked_rows = true} : !q, tensor<1x2x7x8xf32>, tensor<1x2x7x3xf32>
  return
}
// -----
func.func @main(%q: tensor<2x3x5x4xf32>, %bias: tensor<2x3x5x5xf32>) {
  %0 = rabbet.attention %q, %q, %q, %bias {scale = 0.5, zero_masked_rows = false} : tensor<2x3x5x4xf32>, tensor<2x3x5x4xf32>, tensor<2x3x5x4xf32>, tensor<2x3x5x5xf32>
  return
}
// -----
func.func private @twice(%x: tensor<3xf32>) -> tensor<3xf32> {
  %0 = rabbet.add %x, %x : tensor<3xf32>
  return %0 : tensor<3xf32>
}
func.func @main(%p: tensor<i1>, %x: tensor<3xf32>) {
  %0 = rabbet.cond %p : tensor<i1> {
    %1 = func.call @twice(%x) : (tensor<3xf32>) -> tensor<3xf32>
    rabbet.yield %1 : tensor<3xf32>
  } else {
    rabbet.yield %x : tensor<3xf32>
  }
  return
}
// -----
func.func @main(%limit: tensor<i32>, %x: tensor<4xf32>) {
  %one = rabbet.constant dense<1> : tensor<i32>
  %0:2 = rabbet.while_loop %one, %x : tensor<i32>, tensor<4xf32> {
  ^bb0(%i: tensor<i32>, %y: tensor<4xf32>):
    %more = rabbet.compare %i, %limit {predicate = "lt"} : tensor<i32>
    rabbet.yield %more : tensor<i1>
  } do {
  ^bb0(%i: tensor<i32>, %y: tensor<4xf32>):
    %next = rabbet.add %i, %one : tensor<i32>
    %z = rabbet.mul %y, %x : tensor<4xf32>
    rabbet.yield %next, %z : tensor<i32>, tensor<4xf32>
  }
  return
}
// -----
func.func @main(%size: tensor<i64>, %x: tensor<6xf32>) {
  %0 = rabbet.abs %size : tensor<i64>
  rabbet.bind %0 {symbol = "n"} : tensor<i64>
  %1 = rabbet.slice %x {starts = [0], sizes = [n], strides = [1]} : tensor<6xf32>
  return
}
// -----
"func.func"() <{function_type = (tensor<2x3xf32>) -> tensor<2xf32>, sym_name = "main"}> ({
^bb0(%x: tensor<2x3xf32>):
  %0 = "rabbet.reduce"(%x) {axes = array<i64: 1>, kind = "min"} : (tensor<2x3xf32>) -> tensor<2xf32> loc("node")
  %1 = "rabbet.iota"() {dtype = i64, size = #rabbet.extent<4>} : () -> tensor<4xi64>
  "func.return"(%0) : (tensor<2xf32>) -> ()
}) : () -> ()
