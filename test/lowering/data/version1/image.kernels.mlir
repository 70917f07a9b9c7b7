#map = affine_map<(d0, d1, d2, d3) -> (d0, d3, d1, d2)>
#map1 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map2 = affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1 + d4, d2 + d5, d6)>
#map3 = affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d3, d6, d4, d5)>
#map4 = affine_map<(d0, d1, d2, d3, d4, d5, d6) -> (d0, d1, d2, d3)>
#map5 = affine_map<(d0, d1, d2, d3) -> ()>
#map6 = affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1 + d5, d2 + d6, d3 + d7)>
#map7 = affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d3, d4, d7, d5, d6)>
#map8 = affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d4)>
#map9 = affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1 * 2 + d4, d2 * 2 + d5, d3)>
#map10 = affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5)>
#map11 = affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>
#map12 = affine_map<(d0, d1, d2, d3) -> (d0, d2, d3, d1)>
#map13 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>
#map14 = affine_map<(d0) -> (d0)>
#map15 = affine_map<(d0, d1, d2, d3) -> (d3)>
module attributes {rabbet.phase = "kernels"} {
  func.func private @pad_0(%arg0: tensor<1x3x8x8xf32>) -> tensor<1x10x10x3xf32> attributes {rabbet.kernel} {
    %0 = tensor.empty() : tensor<1x10x10x3xf32>
    %cst = arith.constant dense<0.000000e+00> : tensor<f32>
    %1 = tensor.empty() : tensor<1x8x8x3xf32>
    %2 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg0 : tensor<1x3x8x8xf32>) outs(%1 : tensor<1x8x8x3xf32>) attrs =  {rabbet.op = "transpose"} {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<1x8x8x3xf32>
    %3 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%0 : tensor<1x10x10x3xf32>) attrs =  {rabbet.op = "pad"} {
    ^bb0(%out: f32):
      %4 = linalg.index 0 : index
      %5 = linalg.index 1 : index
      %6 = linalg.index 2 : index
      %7 = linalg.index 3 : index
      %extracted = tensor.extract %cst[] : tensor<f32>
      %c1 = arith.constant 1 : index
      %8 = arith.cmpi sge, %5, %c1 : index
      %c9 = arith.constant 9 : index
      %9 = arith.cmpi slt, %5, %c9 : index
      %c1_0 = arith.constant 1 : index
      %10 = arith.subi %5, %c1_0 : index
      %c1_1 = arith.constant 1 : index
      %11 = arith.cmpi sge, %6, %c1_1 : index
      %c9_2 = arith.constant 9 : index
      %12 = arith.cmpi slt, %6, %c9_2 : index
      %c1_3 = arith.constant 1 : index
      %13 = arith.subi %6, %c1_3 : index
      %14 = arith.andi %8, %9 : i1
      %15 = arith.andi %14, %11 : i1
      %16 = arith.andi %15, %12 : i1
      %17 = scf.if %16 -> (f32) {
        %extracted_4 = tensor.extract %2[%4, %10, %13, %7] : tensor<1x8x8x3xf32>
        scf.yield %extracted_4 : f32
      } else {
        scf.yield %extracted : f32
      }
      linalg.yield %17 : f32
    } -> tensor<1x10x10x3xf32>
    return %3 : tensor<1x10x10x3xf32>
  }
  func.func private @conv_max_1(%arg0: tensor<1x10x10x3xf32>, %arg1: tensor<4x3x3x3xf32> {rabbet.constant}) -> tensor<1x8x8x4xf32> attributes {rabbet.kernel} {
    %cst = arith.constant 0.000000e+00 : f32
    %0 = tensor.empty() : tensor<1x8x8x4xf32>
    %1 = linalg.fill ins(%cst : f32) outs(%0 : tensor<1x8x8x4xf32>) -> tensor<1x8x8x4xf32>
    %2 = linalg.generic {indexing_maps = [#map2, #map3, #map4], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%arg0, %arg1 : tensor<1x10x10x3xf32>, tensor<4x3x3x3xf32>) outs(%1 : tensor<1x8x8x4xf32>) attrs =  {rabbet.op = "conv"} {
    ^bb0(%in: f32, %in_1: f32, %out: f32):
      %5 = arith.mulf %in, %in_1 : f32
      %6 = arith.addf %out, %5 : f32
      linalg.yield %6 : f32
    } -> tensor<1x8x8x4xf32>
    %cst_0 = arith.constant dense<0.000000e+00> : tensor<f32>
    %3 = linalg.generic {indexing_maps = [#map5, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%cst_0 : tensor<f32>) outs(%0 : tensor<1x8x8x4xf32>) attrs =  {rabbet.op = "broadcast"} {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<1x8x8x4xf32>
    %4 = linalg.generic {indexing_maps = [#map1, #map1, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%2, %3 : tensor<1x8x8x4xf32>, tensor<1x8x8x4xf32>) outs(%0 : tensor<1x8x8x4xf32>) attrs =  {rabbet.op = "max"} {
    ^bb0(%in: f32, %in_1: f32, %out: f32):
      %5 = arith.maximumf %in, %in_1 : f32
      linalg.yield %5 : f32
    } -> tensor<1x8x8x4xf32>
    return %4 : tensor<1x8x8x4xf32>
  }
  func.func private @conv_2(%arg0: tensor<1x8x8x4xf32>, %arg1: tensor<4x1x3x3xf32> {rabbet.constant}) -> tensor<1x6x6x4x1xf32> attributes {rabbet.kernel} {
    %c4 = arith.constant 4 : index
    %c1 = arith.constant 1 : index
    %c1_0 = arith.constant 1 : index
    %c3 = arith.constant 3 : index
    %c3_1 = arith.constant 3 : index
    %from_elements = tensor.from_elements %c4, %c1, %c1_0, %c3, %c3_1 : tensor<5xindex>
    %reshape = tensor.reshape %arg1(%from_elements) : (tensor<4x1x3x3xf32>, tensor<5xindex>) -> tensor<4x1x1x3x3xf32>
    %cst = arith.constant 0.000000e+00 : f32
    %0 = tensor.empty() : tensor<1x6x6x4x1xf32>
    %1 = linalg.fill ins(%cst : f32) outs(%0 : tensor<1x6x6x4x1xf32>) -> tensor<1x6x6x4x1xf32>
    %2 = linalg.generic {indexing_maps = [#map6, #map7, #map8], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%arg0, %reshape : tensor<1x8x8x4xf32>, tensor<4x1x1x3x3xf32>) outs(%1 : tensor<1x6x6x4x1xf32>) attrs =  {rabbet.op = "conv"} {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %3 = arith.mulf %in, %in_2 : f32
      %4 = arith.addf %out, %3 : f32
      linalg.yield %4 : f32
    } -> tensor<1x6x6x4x1xf32>
    return %2 : tensor<1x6x6x4x1xf32>
  }
  func.func private @pool_abs_cast_3(%arg0: tensor<1x6x6x4x1xf32>) -> (tensor<1x3x3x4xf32>, tensor<1x4x3x3xui8>, tensor<1x4x3x3xf16>) attributes {rabbet.kernel} {
    %c1 = arith.constant 1 : index
    %c6 = arith.constant 6 : index
    %c6_0 = arith.constant 6 : index
    %c4 = arith.constant 4 : index
    %from_elements = tensor.from_elements %c1, %c6, %c6_0, %c4 : tensor<4xindex>
    %reshape = tensor.reshape %arg0(%from_elements) : (tensor<1x6x6x4x1xf32>, tensor<4xindex>) -> tensor<1x6x6x4xf32>
    %0 = tensor.empty() : tensor<2x2xf32>
    %cst = arith.constant 0xFF800000 : f32
    %1 = tensor.empty() : tensor<1x3x3x4xf32>
    %2 = linalg.fill ins(%cst : f32) outs(%1 : tensor<1x3x3x4xf32>) -> tensor<1x3x3x4xf32>
    %3 = linalg.generic {indexing_maps = [#map9, #map10, #map11], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]} ins(%reshape, %0 : tensor<1x6x6x4xf32>, tensor<2x2xf32>) outs(%2 : tensor<1x3x3x4xf32>) attrs =  {rabbet.op = "pool"} {
    ^bb0(%in: f32, %in_2: f32, %out: f32):
      %15 = arith.maximumf %out, %in : f32
      linalg.yield %15 : f32
    } -> tensor<1x3x3x4xf32>
    %4 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%3 : tensor<1x3x3x4xf32>) outs(%1 : tensor<1x3x3x4xf32>) attrs =  {rabbet.op = "abs"} {
    ^bb0(%in: f32, %out: f32):
      %15 = math.absf %in : f32
      linalg.yield %15 : f32
    } -> tensor<1x3x3x4xf32>
    %5 = tensor.empty() : tensor<1x3x3x4xui8>
    %6 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%4 : tensor<1x3x3x4xf32>) outs(%5 : tensor<1x3x3x4xui8>) attrs =  {rabbet.op = "cast"} {
    ^bb0(%in: f32, %out: ui8):
      %cst_2 = arith.constant 0.000000e+00 : f32
      %15 = arith.cmpf ogt, %in, %cst_2 : f32
      %cst_3 = arith.constant 2.560000e+02 : f32
      %16 = arith.cmpf olt, %in, %cst_3 : f32
      %17 = arith.andi %15, %16 : i1
      %cst_4 = arith.constant 0.000000e+00 : f32
      %18 = arith.select %17, %in, %cst_4 : f32
      %19 = arith.fptosi %18 : f32 to i32
      %20 = arith.trunci %19 : i32 to i8
      %cst_5 = arith.constant 2.560000e+02 : f32
      %21 = arith.cmpf oge, %in, %cst_5 : f32
      %cst_6 = arith.constant 0.000000e+00 : f32
      %22 = arith.cmpf ole, %in, %cst_6 : f32
      %c0_i8 = arith.constant 0 : i8
      %23 = arith.select %22, %c0_i8, %20 : i8
      %c-1_i8 = arith.constant -1 : i8
      %24 = arith.select %21, %c-1_i8, %23 : i8
      %25 = builtin.unrealized_conversion_cast %24 : i8 to ui8
      linalg.yield %25 : ui8
    } -> tensor<1x3x3x4xui8>
    %cst_1 = arith.constant dense<1> : tensor<ui8>
    %7 = linalg.generic {indexing_maps = [#map5, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%cst_1 : tensor<ui8>) outs(%5 : tensor<1x3x3x4xui8>) attrs =  {rabbet.op = "broadcast"} {
    ^bb0(%in: ui8, %out: ui8):
      linalg.yield %in : ui8
    } -> tensor<1x3x3x4xui8>
    %8 = linalg.generic {indexing_maps = [#map1, #map1, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%6, %7 : tensor<1x3x3x4xui8>, tensor<1x3x3x4xui8>) outs(%5 : tensor<1x3x3x4xui8>) attrs =  {rabbet.op = "add"} {
    ^bb0(%in: ui8, %in_2: ui8, %out: ui8):
      %15 = builtin.unrealized_conversion_cast %in : ui8 to i8
      %16 = builtin.unrealized_conversion_cast %in_2 : ui8 to i8
      %17 = arith.addi %15, %16 : i8
      %18 = builtin.unrealized_conversion_cast %17 : i8 to ui8
      linalg.yield %18 : ui8
    } -> tensor<1x3x3x4xui8>
    %9 = tensor.empty() : tensor<1x4x3x3xui8>
    %10 = linalg.generic {indexing_maps = [#map12, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%8 : tensor<1x3x3x4xui8>) outs(%9 : tensor<1x4x3x3xui8>) attrs =  {rabbet.op = "transpose"} {
    ^bb0(%in: ui8, %out: ui8):
      linalg.yield %in : ui8
    } -> tensor<1x4x3x3xui8>
    %11 = tensor.empty() : tensor<1x3x3x4xf16>
    %12 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%3 : tensor<1x3x3x4xf32>) outs(%11 : tensor<1x3x3x4xf16>) attrs =  {rabbet.op = "cast"} {
    ^bb0(%in: f32, %out: f16):
      %15 = arith.truncf %in : f32 to f16
      linalg.yield %15 : f16
    } -> tensor<1x3x3x4xf16>
    %13 = tensor.empty() : tensor<1x4x3x3xf16>
    %14 = linalg.generic {indexing_maps = [#map12, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%12 : tensor<1x3x3x4xf16>) outs(%13 : tensor<1x4x3x3xf16>) attrs =  {rabbet.op = "transpose"} {
    ^bb0(%in: f16, %out: f16):
      linalg.yield %in : f16
    } -> tensor<1x4x3x3xf16>
    return %3, %10, %14 : tensor<1x3x3x4xf32>, tensor<1x4x3x3xui8>, tensor<1x4x3x3xf16>
  }
  func.func private @arg_reduce_4(%arg0: tensor<1x3x3x4xf32>) -> tensor<1x3x3xi64> attributes {rabbet.kernel} {
    %cst = arith.constant 0xFF800000 : f32
    %0 = tensor.empty() : tensor<1x3x3xf32>
    %1 = linalg.fill ins(%cst : f32) outs(%0 : tensor<1x3x3xf32>) -> tensor<1x3x3xf32>
    %2 = linalg.generic {indexing_maps = [#map1, #map13], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%arg0 : tensor<1x3x3x4xf32>) outs(%1 : tensor<1x3x3xf32>) attrs =  {rabbet.op = "arg_reduce"} {
    ^bb0(%in: f32, %out: f32):
      %13 = arith.maximumf %out, %in : f32
      linalg.yield %13 : f32
    } -> tensor<1x3x3xf32>
    %3 = tensor.empty() : tensor<1x3x3x4xf32>
    %4 = linalg.generic {indexing_maps = [#map13, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%2 : tensor<1x3x3xf32>) outs(%3 : tensor<1x3x3x4xf32>) attrs =  {rabbet.op = "arg_reduce"} {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<1x3x3x4xf32>
    %5 = tensor.empty() : tensor<4xi64>
    %6 = linalg.generic {indexing_maps = [#map14], iterator_types = ["parallel"]} outs(%5 : tensor<4xi64>) attrs =  {rabbet.op = "arg_reduce"} {
    ^bb0(%out: i64):
      %13 = linalg.index 0 : index
      %14 = arith.index_cast %13 : index to i64
      linalg.yield %14 : i64
    } -> tensor<4xi64>
    %7 = tensor.empty() : tensor<1x3x3x4xi64>
    %8 = linalg.generic {indexing_maps = [#map15, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%6 : tensor<4xi64>) outs(%7 : tensor<1x3x3x4xi64>) attrs =  {rabbet.op = "arg_reduce"} {
    ^bb0(%in: i64, %out: i64):
      linalg.yield %in : i64
    } -> tensor<1x3x3x4xi64>
    %9 = linalg.generic {indexing_maps = [#map1, #map1, #map1, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg0, %4, %8 : tensor<1x3x3x4xf32>, tensor<1x3x3x4xf32>, tensor<1x3x3x4xi64>) outs(%7 : tensor<1x3x3x4xi64>) attrs =  {rabbet.op = "arg_reduce"} {
    ^bb0(%in: f32, %in_0: f32, %in_1: i64, %out: i64):
      %13 = arith.cmpf oeq, %in, %in_0 : f32
      %14 = arith.cmpf une, %in, %in : f32
      %15 = arith.ori %13, %14 : i1
      %c9223372036854775807_i64_2 = arith.constant 9223372036854775807 : i64
      %16 = arith.select %15, %in_1, %c9223372036854775807_i64_2 : i64
      linalg.yield %16 : i64
    } -> tensor<1x3x3x4xi64>
    %c9223372036854775807_i64 = arith.constant 9223372036854775807 : i64
    %10 = tensor.empty() : tensor<1x3x3xi64>
    %11 = linalg.fill ins(%c9223372036854775807_i64 : i64) outs(%10 : tensor<1x3x3xi64>) -> tensor<1x3x3xi64>
    %12 = linalg.generic {indexing_maps = [#map1, #map13], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%9 : tensor<1x3x3x4xi64>) outs(%11 : tensor<1x3x3xi64>) attrs =  {rabbet.op = "arg_reduce"} {
    ^bb0(%in: i64, %out: i64):
      %13 = arith.minsi %out, %in : i64
      linalg.yield %13 : i64
    } -> tensor<1x3x3xi64>
    return %12 : tensor<1x3x3xi64>
  }
  func.func private @concat_5(%arg0: tensor<1x3x3x4xf32>) -> tensor<1x8x3x3xf32> attributes {rabbet.kernel} {
    %0 = tensor.empty() : tensor<1x3x3x8xf32>
    %1 = tensor.empty() : tensor<1x3x3x4xf32>
    %2 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%1 : tensor<1x3x3x4xf32>) attrs =  {rabbet.op = "reverse"} {
    ^bb0(%out: f32):
      %6 = linalg.index 0 : index
      %7 = linalg.index 1 : index
      %8 = linalg.index 2 : index
      %9 = linalg.index 3 : index
      %c3 = arith.constant 3 : index
      %10 = arith.subi %c3, %9 : index
      %extracted = tensor.extract %arg0[%6, %7, %8, %10] : tensor<1x3x3x4xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x3x3x4xf32>
    %3 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%0 : tensor<1x3x3x8xf32>) attrs =  {rabbet.op = "concat"} {
    ^bb0(%out: f32):
      %6 = linalg.index 0 : index
      %7 = linalg.index 1 : index
      %8 = linalg.index 2 : index
      %9 = linalg.index 3 : index
      %cst = arith.constant 0.000000e+00 : f32
      %c4 = arith.constant 4 : index
      %10 = arith.cmpi slt, %9, %c4 : index
      %11 = scf.if %10 -> (f32) {
        %extracted = tensor.extract %arg0[%6, %7, %8, %9] : tensor<1x3x3x4xf32>
        scf.yield %extracted : f32
      } else {
        scf.yield %cst : f32
      }
      %c4_0 = arith.constant 4 : index
      %12 = arith.cmpi sge, %9, %c4_0 : index
      %c4_1 = arith.constant 4 : index
      %13 = arith.subi %9, %c4_1 : index
      %14 = scf.if %12 -> (f32) {
        %extracted = tensor.extract %2[%6, %7, %8, %13] : tensor<1x3x3x4xf32>
        scf.yield %extracted : f32
      } else {
        scf.yield %11 : f32
      }
      linalg.yield %14 : f32
    } -> tensor<1x3x3x8xf32>
    %4 = tensor.empty() : tensor<1x8x3x3xf32>
    %5 = linalg.generic {indexing_maps = [#map12, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%3 : tensor<1x3x3x8xf32>) outs(%4 : tensor<1x8x3x3xf32>) attrs =  {rabbet.op = "transpose"} {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<1x8x3x3xf32>
    return %5 : tensor<1x8x3x3xf32>
  }
  func.func @image(%arg0: tensor<1x3x8x8xf32> {rabbet.name = "x"}) -> (tensor<1x8x3x3xf32> {rabbet.name = "y"}, tensor<1x3x3xi64> {rabbet.name = "best"}, tensor<1x4x3x3xui8> {rabbet.name = "bytes"}, tensor<1x4x3x3xf16> {rabbet.name = "half"}) {
    %cst = arith.constant dense<"0x0823E9BD4D32D63EA186C0BEB9618A3D092395BEB18C963E3A40C1BFACE9243F6C736BBE7A9BB73E213DAEBE6206A43EBD4989BF3636983FC00DDABFC70585BF7252713E6A3EBB3F92668E3EB7DB7DBE5B69B6BF08DE43BE1DD5A2BC8E64D83F99431F3F51B9C3BFC0B60140BC3ECABE462461BFFDC6BC3FB2CC4BBD321CBCBE6F09603EA24A583F484B7E3FA206B0BF3ECEFF3F8565723FA426C2BEB19351BF331178BFD6ADFC3D65E425BFC8CE43BF5EAE4F3F92A8BA3E3E05CABEA7F73B3F4306AF3F75188CBF56711ABFAA4F713F7D0C383FBF23683E38CA943F864A8BBF6354BDBF6DD35DBF66F8FA3D58CC4BBFA874F9BE9C9979BF72D41EBFDE9C80BF8824BC3EFB7D4B3F03FDF5BE7C3D54BE8DBE14BF1400083F0363B63D550DCC3F6D388CBFED99B93ED752E33E9D8BB8BE7E62153F8321B8BF789A07401DC8ABBF7D786B3FF3808FBF2350933F1A01C5BE9D39223EFB7E5A3DDBE48C3FDEA1A4BE57E63DC0369342BF151F3C3E0C85E1BEFB12453F3CF6813F7E5117BEB3ACBEBF532CB13F7FA18A3F952F99BE33EE0640CE9FB2BE248D91BF499D1FBE75F6893FF3FC6FBFBEC1F93FBE8265BF0555743F"> : tensor<4x3x3x3xf32>
    %cst_0 = arith.constant dense<[[[[0.544462383, -0.154057056, 1.08053303], [-1.49979877, 1.35757184, -0.0636840314], [-0.542435229, 0.749174058, 1.05989897]]], [[[0.769795417, 1.99950385, 1.08072603], [1.28350663, -0.539863944, 0.106523775], [0.562982559, -0.0177422371, 0.301635236]]], [[[0.426104754, 0.844243943, -0.101608887], [-0.349799216, -0.828315675, -0.891732335], [1.17245126, -0.0845214874, 0.786944389]]], [[[-1.29736388, -1.93816805, -1.04909122], [1.14662695, 1.06807745, 0.332038611], [-0.802170157, -0.130802646, -0.297760487]]]]> : tensor<4x1x3x3xf32>
    %0 = call @pad_0(%arg0) : (tensor<1x3x8x8xf32>) -> tensor<1x10x10x3xf32>
    %1 = call @conv_max_1(%0, %cst) : (tensor<1x10x10x3xf32>, tensor<4x3x3x3xf32>) -> tensor<1x8x8x4xf32>
    %2 = call @conv_2(%1, %cst_0) : (tensor<1x8x8x4xf32>, tensor<4x1x3x3xf32>) -> tensor<1x6x6x4x1xf32>
    %3:3 = call @pool_abs_cast_3(%2) : (tensor<1x6x6x4x1xf32>) -> (tensor<1x3x3x4xf32>, tensor<1x4x3x3xui8>, tensor<1x4x3x3xf16>)
    %4 = call @arg_reduce_4(%3#0) : (tensor<1x3x3x4xf32>) -> tensor<1x3x3xi64>
    %5 = call @concat_5(%3#0) : (tensor<1x3x3x4xf32>) -> tensor<1x8x3x3xf32>
    return %5, %4, %3#1, %3#2 : tensor<1x8x3x3xf32>, tensor<1x3x3xi64>, tensor<1x4x3x3xui8>, tensor<1x4x3x3xf16>
  }
}
