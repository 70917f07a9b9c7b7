// maps with constants, floordiv, mod and a reversal
func.func @main(%a: tensor<3x4xf32>, %b: tensor<14xf32>, %c: tensor<12xf32>) -> tensor<12xf32> {
  %r = linalg.generic {indexing_maps = [affine_map<(i) -> (i floordiv 4, i mod 4)>, affine_map<(i) -> (i + 2)>, affine_map<(i) -> (11 - i)>, affine_map<(i) -> (2, i ceildiv 5)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      ins(%a, %b, %c, %a : tensor<3x4xf32>, tensor<14xf32>, tensor<12xf32>, tensor<3x4xf32>) outs(%c : tensor<12xf32>) {
  ^bb0(%x: f32, %y: f32, %z: f32, %w: f32, %old: f32):
    %0 = math.fma %x, %y, %z : f32
    %1 = math.fma %0, %w, %old : f32
    linalg.yield %1 : f32
  } -> tensor<12xf32>
  return %r : tensor<12xf32>
}
// -----
// outputs that are strided, diagonal and overlapping
func.func @main(%a: tensor<4x3xf32>, %b: tensor<9xf32>, %c: tensor<4x4xf32>) -> (tensor<9xf32>, tensor<4x4xf32>) {
  %r:2 = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (2 * i + j)>, affine_map<(i, j) -> (i, i)>], iterator_types = ["parallel", "reduction"]}
      ins(%a : tensor<4x3xf32>) outs(%b, %c : tensor<9xf32>, tensor<4x4xf32>) {
  ^bb0(%x: f32, %p: f32, %q: f32):
    %0 = arith.addf %p, %x : f32
    linalg.yield %0, %x : f32, f32
  } -> (tensor<9xf32>, tensor<4x4xf32>)
  return %r#0, %r#1 : tensor<9xf32>, tensor<4x4xf32>
}
// -----
// a combiner that depends on order, over interleaved loops
func.func @main(%a: tensor<3x21x2xf32>, %b: tensor<21xf32>) -> tensor<21xf32> {
  %half = arith.constant 0.5 : f32
  %r = linalg.generic {indexing_maps = [affine_map<(i, j, k) -> (i, j, k)>, affine_map<(i, j, k) -> ()>, affine_map<(i, j, k) -> (j)>], iterator_types = ["reduction", "parallel", "reduction"]}
      ins(%a, %half : tensor<3x21x2xf32>, f32) outs(%b : tensor<21xf32>) {
  ^bb0(%x: f32, %k: f32, %old: f32):
    %0 = arith.mulf %old, %k : f32
    %1 = arith.subf %x, %0 : f32
    linalg.yield %1 : f32
  } -> tensor<21xf32>
  return %r : tensor<21xf32>
}
// -----
// reduce, map, elementwise and copy
func.func @main(%a: tensor<5x6x7xi32>, %b: tensor<6xi32>, %f: tensor<6xf32>) -> (tensor<6xi32>, tensor<6xf32>, tensor<6xf16>) {
  %x = linalg.reduce { arith.xori } ins(%a : tensor<5x6x7xi32>) outs(%b : tensor<6xi32>) dimensions = [0, 2]
  %m = linalg.map { arith.subi } ins(%x, %b : tensor<6xi32>, tensor<6xi32>) outs(%b : tensor<6xi32>)
  %c = linalg.copy ins(%m : tensor<6xi32>) outs(%f : tensor<6xf32>) -> tensor<6xf32>
  %e = linalg.elementwise kind=#linalg.elementwise_kind<mul> ins(%c, %f : tensor<6xf32>, tensor<6xf32>) outs(%f : tensor<6xf32>) -> tensor<6xf32>
  %empty = tensor.empty() : tensor<6xf16>
  %h = linalg.copy ins(%m : tensor<6xi32>) outs(%empty : tensor<6xf16>) -> tensor<6xf16>
  %s = linalg.square ins(%h : tensor<6xf16>) outs(%empty : tensor<6xf16>) -> tensor<6xf16>
  return %m, %e, %s : tensor<6xi32>, tensor<6xf32>, tensor<6xf16>
}
// -----
// products of halves, and of a matrix and a vector
func.func @main(%a: tensor<16x16xf16>, %c: tensor<16x16xf32>, %v: tensor<16xf32>) -> (tensor<16x16xf16>, tensor<16xf32>) {
  %h = linalg.matmul ins(%a, %a : tensor<16x16xf16>, tensor<16x16xf16>) outs(%a : tensor<16x16xf16>) -> tensor<16x16xf16>
  %w = linalg.matmul indexing_maps = [affine_map<(m, n, k) -> (k, m)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %a : tensor<16x16xf16>, tensor<16x16xf16>) outs(%c : tensor<16x16xf32>) -> tensor<16x16xf32>
  %y = linalg.matvec ins(%w, %v : tensor<16x16xf32>, tensor<16xf32>) outs(%v : tensor<16xf32>) -> tensor<16xf32>
  return %h, %y : tensor<16x16xf16>, tensor<16xf32>
}
// -----
// channels last, and a weight that varies with the image
func.func @main(%x: tensor<2x7x7x8xf32>, %w: tensor<3x3x8x8xf32>, %d: tensor<2x2x8xf32>, %o: tensor<2x5x5x8xf32>, %p: tensor<2x2x2x8xf32>, %v: tensor<2x3x3x8x8xf32>) -> (tensor<2x2x2x8xf32>, tensor<2x5x5x8xf32>) {
  %c = linalg.conv_2d_nhwc_hwcf ins(%x, %w : tensor<2x7x7x8xf32>, tensor<3x3x8x8xf32>) outs(%o : tensor<2x5x5x8xf32>) -> tensor<2x5x5x8xf32>
  %r = linalg.depthwise_conv_2d_nhwc_hwc {dilations = dense<2> : vector<2xi64>, strides = dense<2> : vector<2xi64>}
      ins(%c, %d : tensor<2x5x5x8xf32>, tensor<2x2x8xf32>) outs(%p : tensor<2x2x2x8xf32>) -> tensor<2x2x2x8xf32>
  %s = linalg.generic {indexing_maps = [affine_map<(n, y, x, f, i, j, c) -> (n, y + i, x + j, c)>, affine_map<(n, y, x, f, i, j, c) -> (n, i, j, c, f)>, affine_map<(n, y, x, f, i, j, c) -> (n, y, x, f)>], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]}
      ins(%x, %v : tensor<2x7x7x8xf32>, tensor<2x3x3x8x8xf32>) outs(%o : tensor<2x5x5x8xf32>) {
  ^bb0(%a: f32, %b: f32, %old: f32):
    %0 = arith.mulf %b, %a : f32
    %1 = arith.addf %0, %old : f32
    linalg.yield %1 : f32
  } -> tensor<2x5x5x8xf32>
  return %r, %s : tensor<2x2x2x8xf32>, tensor<2x5x5x8xf32>
}
// -----
// generate, splat, from_elements, insert and a computed padding
func.func @main(%a: tensor<2x3xi64>) -> (tensor<4x5xi64>, tensor<2x2xi64>) {
  %c1 = arith.constant 1 : index
  %big = arith.constant 100000 : index
  %seven = arith.constant 7 : i64
  %x = tensor.extract %a[%c1, %c1] : tensor<2x3xi64>
  %g = tensor.generate {
  ^bb0(%i: index, %j: index):
    %0 = affine.apply affine_map<(i, j) -> ((i - j) floordiv 2 + j mod 3)>(%i, %j)
    %1 = arith.muli %0, %big : index
    %2 = arith.muli %1, %big : index
    %3 = affine.min affine_map<(i, j) -> (i, j)>(%2, %1)
    %4 = arith.index_cast %3 : index to i64
    tensor.yield %4 : i64
  } : tensor<4x5xi64>
  %p = tensor.pad %a low[1, 2] high[1, 0] {
  ^bb0(%i: index, %j: index):
    %0 = arith.index_cast %j : index to i64
    %1 = arith.subi %0, %x : i64
    tensor.yield %1 : i64
  } : tensor<2x3xi64> to tensor<4x5xi64>
  %s = tensor.splat %x : tensor<4x5xi64>
  %sum = arith.addi %g, %p : tensor<4x5xi64>
  %r = arith.muli %sum, %s : tensor<4x5xi64>
  %f = tensor.from_elements %x, %seven, %seven, %x : tensor<2x2xi64>
  %y = arith.addi %x, %seven : i64
  %t = tensor.insert %y into %f[%c1, %c1] : tensor<2x2xi64>
  return %r, %t : tensor<4x5xi64>, tensor<2x2xi64>
}
// -----
// slices at positions that are data, and of a lower rank
func.func @main(%a: tensor<12x6xf32>, %at: tensor<i32>) -> (tensor<3xf32>, tensor<12x6xf32>) {
  %n = tensor.extract %at[] : tensor<i32>
  %i = arith.index_cast %n : i32 to index
  %row = tensor.extract_slice %a[%i, 1] [1, 3] [1, 2] : tensor<12x6xf32> to tensor<3xf32>
  %r = tensor.insert_slice %row into %a[%i, 4] [3, 1] [1, 1] : tensor<3xf32> into tensor<12x6xf32>
  return %row, %r : tensor<3xf32>, tensor<12x6xf32>
}
// -----
// calls, casts and a branch on a size
// inputs: 5 3
func.func private @double(%x: tensor<?xf32>) -> tensor<?xf32> {
  %0 = arith.addf %x, %x : tensor<?xf32>
  return %0 : tensor<?xf32>
}
func.func @main(%a: tensor<?xf32>, %b: tensor<?xf32>) -> (tensor<?xf32>, tensor<8xf32>) {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %a, %c0 : tensor<?xf32>
  %m = tensor.dim %b, %c0 : tensor<?xf32>
  %is_longer = arith.cmpi ugt, %n, %m : index
  %r = scf.if %is_longer -> tensor<?xf32> {
    %0 = func.call @double(%a) : (tensor<?xf32>) -> tensor<?xf32>
    scf.yield %0 : tensor<?xf32>
  } else {
    scf.yield %a : tensor<?xf32>
  }
  %d = func.call @double(%b) : (tensor<?xf32>) -> tensor<?xf32>
  %both = tensor.concat dim(0) %r, %d : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
  %fixed = tensor.cast %both : tensor<?xf32> to tensor<8xf32>
  return %r, %fixed : tensor<?xf32>, tensor<8xf32>
}
// -----
// a walk whose every read depends on the last
func.func @main(%next: tensor<10xi32>, %steps: tensor<10x4xi1>) -> tensor<10xi32> {
  %r = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>], iterator_types = ["parallel", "reduction"]}
      ins(%steps : tensor<10x4xi1>) outs(%next : tensor<10xi32>) {
  ^bb0(%moves: i1, %at: i32):
    %0 = scf.if %moves -> i32 {
      %i = arith.index_castui %at : i32 to index
      %to = tensor.extract %next[%i] : tensor<10xi32>
      scf.yield %to : i32
    } else {
      scf.yield %at : i32
    }
    linalg.yield %0 : i32
  } -> tensor<10xi32>
  return %r : tensor<10xi32>
}
// -----
// scalar ops with two results, or of two types
func.func @main(%n: tensor<9xi32>, %x: tensor<9xf32>) -> (tensor<9xi32>, tensor<9xi32>, tensor<9xi1>, tensor<9xf32>, tensor<9xi1>) {
  %k = arith.constant dense<-1234567891> : tensor<9xi32>
  %m = arith.muli %n, %k : tensor<9xi32>
  %low, %signed = arith.mulsi_extended %m, %k : tensor<9xi32>
  %same, %unsigned = arith.mului_extended %m, %k : tensor<9xi32>
  %sum, %carry = arith.addui_extended %m, %k : tensor<9xi32>, tensor<9xi1>
  %power = math.fpowi %x, %n : tensor<9xf32>, tensor<9xi32>
  %root = math.sqrt %x : tensor<9xf32>
  %is_finite = math.isfinite %root : tensor<9xf32>
  return %signed, %unsigned, %carry, %power, %is_finite : tensor<9xi32>, tensor<9xi32>, tensor<9xi1>, tensor<9xf32>, tensor<9xi1>
}
