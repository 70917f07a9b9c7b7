// UnsupportedError: 'linalg.pack' is not supported
func.func @main(%a: tensor<8xf32>, %b: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %r = linalg.pack %a inner_dims_pos = [0] inner_tiles = [4] into %b : tensor<8xf32> -> tensor<2x4xf32>
  return %r : tensor<2x4xf32>
}
// -----
// UnsupportedError: 'scf.for' is not supported in a function
func.func @main(%a: tensor<8xf32>) -> tensor<8xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %r = scf.for %i = %c0 to %c1 step %c1 iter_args(%x = %a) -> tensor<8xf32> {
    %y = math.exp %x : tensor<8xf32>
    scf.yield %y : tensor<8xf32>
  }
  return %r : tensor<8xf32>
}
// -----
// UnsupportedError: 'func.func' takes a value of type tensor<*xf32>
func.func @main(%a: tensor<*xf32>) -> tensor<*xf32> {
  %r = math.exp %a : tensor<*xf32>
  return %r : tensor<*xf32>
}
// -----
// UnsupportedError: 'arith.trunci' gives a value of type tensor<8xi3>
func.func @main(%a: tensor<8xi8>) -> tensor<8xi8> {
  %n = arith.trunci %a : tensor<8xi8> to tensor<8xi3>
  %r = arith.extsi %n : tensor<8xi3> to tensor<8xi8>
  return %r : tensor<8xi8>
}
// -----
// UnsupportedError: 'arith.addf' does more with an 8-bit float
func.func @main(%a: tensor<8xf8E5M2>) -> tensor<8xf8E5M2> {
  %r = arith.addf %a, %a : tensor<8xf8E5M2>
  return %r : tensor<8xf8E5M2>
}
// -----
// UnsupportedError: 'arith.mulf' does more with an 8-bit float
func.func @main(%a: tensor<8x8xf8E5M2>) -> tensor<8x8xf8E5M2> {
  %r = linalg.matmul ins(%a, %a : tensor<8x8xf8E5M2>, tensor<8x8xf8E5M2>) outs(%a : tensor<8x8xf8E5M2>) -> tensor<8x8xf8E5M2>
  return %r : tensor<8x8xf8E5M2>
}
// -----
// UnsupportedError: 'tensor.empty' has a size that is not arithmetic on other sizes
func.func @main(%a: tensor<i64>) -> tensor<?xf32> {
  %n = tensor.extract %a[] : tensor<i64>
  %size = arith.index_cast %n : i64 to index
  %r = tensor.empty(%size) : tensor<?xf32>
  return %r : tensor<?xf32>
}
// -----
// UnsupportedError: 'linalg.generic' reads the old value of a result that has another map
func.func @main(%a: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %r:2 = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (j, i)>], iterator_types = ["parallel", "parallel"]}
      outs(%a, %a : tensor<4x4xf32>, tensor<4x4xf32>) {
  ^bb0(%x: f32, %y: f32):
    linalg.yield %y, %x : f32, f32
  } -> (tensor<4x4xf32>, tensor<4x4xf32>)
  return %r#0 : tensor<4x4xf32>
}
// -----
// ShapeError: must stay within its tensor: 2 to 9, of 8
func.func @main(%a: tensor<8xf32>) -> tensor<8xf32> {
  %c2 = arith.constant 2 : index
  %r = tensor.generate {
  ^bb0(%i: index):
    %j = arith.addi %i, %c2 : index
    %x = tensor.extract %a[%j] : tensor<8xf32>
    tensor.yield %x : f32
  } : tensor<8xf32>
  return %r : tensor<8xf32>
}
// -----
// UnsupportedError: cannot be computed in the loops of the kernel @both
rabbet.kernel @both(%a: tensor<4xf32>, %b: tensor<6xf32>) -> (tensor<4xf32>, tensor<6xf32>) {
  %x = math.exp %a : tensor<4xf32>
  %y = math.exp %b : tensor<6xf32>
  rabbet.yield %x, %y : tensor<4xf32>, tensor<6xf32>
}
func.func @main(%a: tensor<4xf32>, %b: tensor<6xf32>) -> (tensor<4xf32>, tensor<6xf32>) {
  %r:2 = rabbet.launch @both(%a, %b) : (tensor<4xf32>, tensor<6xf32>) -> (tensor<4xf32>, tensor<6xf32>)
  return %r#0, %r#1 : tensor<4xf32>, tensor<6xf32>
}
