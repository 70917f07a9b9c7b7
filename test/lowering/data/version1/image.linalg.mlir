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
module attributes {rabbet.phase = "linalg"} {
  func.func @image(%arg0: tensor<1x3x8x8xf32> {rabbet.name = "x"}) -> (tensor<1x8x3x3xf32> {rabbet.name = "y"}, tensor<1x3x3xi64> {rabbet.name = "best"}, tensor<1x4x3x3xui8> {rabbet.name = "bytes"}, tensor<1x4x3x3xf16> {rabbet.name = "half"}) {
    %cst = arith.constant dense<"0x0823E9BD4D32D63EA186C0BEB9618A3D092395BEB18C963E3A40C1BFACE9243F6C736BBE7A9BB73E213DAEBE6206A43EBD4989BF3636983FC00DDABFC70585BF7252713E6A3EBB3F92668E3EB7DB7DBE5B69B6BF08DE43BE1DD5A2BC8E64D83F99431F3F51B9C3BFC0B60140BC3ECABE462461BFFDC6BC3FB2CC4BBD321CBCBE6F09603EA24A583F484B7E3FA206B0BF3ECEFF3F8565723FA426C2BEB19351BF331178BFD6ADFC3D65E425BFC8CE43BF5EAE4F3F92A8BA3E3E05CABEA7F73B3F4306AF3F75188CBF56711ABFAA4F713F7D0C383FBF23683E38CA943F864A8BBF6354BDBF6DD35DBF66F8FA3D58CC4BBFA874F9BE9C9979BF72D41EBFDE9C80BF8824BC3EFB7D4B3F03FDF5BE7C3D54BE8DBE14BF1400083F0363B63D550DCC3F6D388CBFED99B93ED752E33E9D8BB8BE7E62153F8321B8BF789A07401DC8ABBF7D786B3FF3808FBF2350933F1A01C5BE9D39223EFB7E5A3DDBE48C3FDEA1A4BE57E63DC0369342BF151F3C3E0C85E1BEFB12453F3CF6813F7E5117BEB3ACBEBF532CB13F7FA18A3F952F99BE33EE0640CE9FB2BE248D91BF499D1FBE75F6893FF3FC6FBFBEC1F93FBE8265BF0555743F"> : tensor<4x3x3x3xf32>
    %cst_0 = arith.constant dense<0.000000e+00> : tensor<f32>
    %0 = tensor.empty() : tensor<1x8x8x3xf32>
    %1 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg0 : tensor<1x3x8x8xf32>) outs(%0 : tensor<1x8x8x3xf32>) attrs =  {rabbet.op = "transpose"} {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<1x8x8x3xf32>
    %2 = tensor.empty() : tensor<1x10x10x3xf32>
    %3 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%2 : tensor<1x10x10x3xf32>) attrs =  {rabbet.op = "pad"} {
    ^bb0(%out: f32):
      %44 = linalg.index 0 : index
      %45 = linalg.index 1 : index
      %46 = linalg.index 2 : index
      %47 = linalg.index 3 : index
      %extracted = tensor.extract %cst_0[] : tensor<f32>
      %c1_14 = arith.constant 1 : index
      %48 = arith.cmpi sge, %45, %c1_14 : index
      %c9 = arith.constant 9 : index
      %49 = arith.cmpi slt, %45, %c9 : index
      %c1_15 = arith.constant 1 : index
      %50 = arith.subi %45, %c1_15 : index
      %c1_16 = arith.constant 1 : index
      %51 = arith.cmpi sge, %46, %c1_16 : index
      %c9_17 = arith.constant 9 : index
      %52 = arith.cmpi slt, %46, %c9_17 : index
      %c1_18 = arith.constant 1 : index
      %53 = arith.subi %46, %c1_18 : index
      %54 = arith.andi %48, %49 : i1
      %55 = arith.andi %54, %51 : i1
      %56 = arith.andi %55, %52 : i1
      %57 = scf.if %56 -> (f32) {
        %extracted_19 = tensor.extract %1[%44, %50, %53, %47] : tensor<1x8x8x3xf32>
        scf.yield %extracted_19 : f32
      } else {
        scf.yield %extracted : f32
      }
      linalg.yield %57 : f32
    } -> tensor<1x10x10x3xf32>
    %cst_1 = arith.constant 0.000000e+00 : f32
    %4 = tensor.empty() : tensor<1x8x8x4xf32>
    %5 = linalg.fill ins(%cst_1 : f32) outs(%4 : tensor<1x8x8x4xf32>) -> tensor<1x8x8x4xf32>
    %6 = linalg.generic {indexing_maps = [#map2, #map3, #map4], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%3, %cst : tensor<1x10x10x3xf32>, tensor<4x3x3x3xf32>) outs(%5 : tensor<1x8x8x4xf32>) attrs =  {rabbet.op = "conv"} {
    ^bb0(%in: f32, %in_14: f32, %out: f32):
      %44 = arith.mulf %in, %in_14 : f32
      %45 = arith.addf %out, %44 : f32
      linalg.yield %45 : f32
    } -> tensor<1x8x8x4xf32>
    %7 = linalg.generic {indexing_maps = [#map5, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%cst_0 : tensor<f32>) outs(%4 : tensor<1x8x8x4xf32>) attrs =  {rabbet.op = "broadcast"} {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<1x8x8x4xf32>
    %8 = linalg.generic {indexing_maps = [#map1, #map1, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%6, %7 : tensor<1x8x8x4xf32>, tensor<1x8x8x4xf32>) outs(%4 : tensor<1x8x8x4xf32>) attrs =  {rabbet.op = "max"} {
    ^bb0(%in: f32, %in_14: f32, %out: f32):
      %44 = arith.maximumf %in, %in_14 : f32
      linalg.yield %44 : f32
    } -> tensor<1x8x8x4xf32>
    %cst_2 = arith.constant dense<[[[[0.544462383, -0.154057056, 1.08053303], [-1.49979877, 1.35757184, -0.0636840314], [-0.542435229, 0.749174058, 1.05989897]]], [[[0.769795417, 1.99950385, 1.08072603], [1.28350663, -0.539863944, 0.106523775], [0.562982559, -0.0177422371, 0.301635236]]], [[[0.426104754, 0.844243943, -0.101608887], [-0.349799216, -0.828315675, -0.891732335], [1.17245126, -0.0845214874, 0.786944389]]], [[[-1.29736388, -1.93816805, -1.04909122], [1.14662695, 1.06807745, 0.332038611], [-0.802170157, -0.130802646, -0.297760487]]]]> : tensor<4x1x3x3xf32>
    %c4 = arith.constant 4 : index
    %c1 = arith.constant 1 : index
    %c1_3 = arith.constant 1 : index
    %c3 = arith.constant 3 : index
    %c3_4 = arith.constant 3 : index
    %from_elements = tensor.from_elements %c4, %c1, %c1_3, %c3, %c3_4 : tensor<5xindex>
    %reshape = tensor.reshape %cst_2(%from_elements) : (tensor<4x1x3x3xf32>, tensor<5xindex>) -> tensor<4x1x1x3x3xf32>
    %cst_5 = arith.constant 0.000000e+00 : f32
    %9 = tensor.empty() : tensor<1x6x6x4x1xf32>
    %10 = linalg.fill ins(%cst_5 : f32) outs(%9 : tensor<1x6x6x4x1xf32>) -> tensor<1x6x6x4x1xf32>
    %11 = linalg.generic {indexing_maps = [#map6, #map7, #map8], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%8, %reshape : tensor<1x8x8x4xf32>, tensor<4x1x1x3x3xf32>) outs(%10 : tensor<1x6x6x4x1xf32>) attrs =  {rabbet.op = "conv"} {
    ^bb0(%in: f32, %in_14: f32, %out: f32):
      %44 = arith.mulf %in, %in_14 : f32
      %45 = arith.addf %out, %44 : f32
      linalg.yield %45 : f32
    } -> tensor<1x6x6x4x1xf32>
    %c1_6 = arith.constant 1 : index
    %c6 = arith.constant 6 : index
    %c6_7 = arith.constant 6 : index
    %c4_8 = arith.constant 4 : index
    %from_elements_9 = tensor.from_elements %c1_6, %c6, %c6_7, %c4_8 : tensor<4xindex>
    %reshape_10 = tensor.reshape %11(%from_elements_9) : (tensor<1x6x6x4x1xf32>, tensor<4xindex>) -> tensor<1x6x6x4xf32>
    %12 = tensor.empty() : tensor<2x2xf32>
    %cst_11 = arith.constant 0xFF800000 : f32
    %13 = tensor.empty() : tensor<1x3x3x4xf32>
    %14 = linalg.fill ins(%cst_11 : f32) outs(%13 : tensor<1x3x3x4xf32>) -> tensor<1x3x3x4xf32>
    %15 = linalg.generic {indexing_maps = [#map9, #map10, #map11], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]} ins(%reshape_10, %12 : tensor<1x6x6x4xf32>, tensor<2x2xf32>) outs(%14 : tensor<1x3x3x4xf32>) attrs =  {rabbet.op = "pool"} {
    ^bb0(%in: f32, %in_14: f32, %out: f32):
      %44 = arith.maximumf %out, %in : f32
      linalg.yield %44 : f32
    } -> tensor<1x3x3x4xf32>
    %16 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%13 : tensor<1x3x3x4xf32>) attrs =  {rabbet.op = "reverse"} {
    ^bb0(%out: f32):
      %44 = linalg.index 0 : index
      %45 = linalg.index 1 : index
      %46 = linalg.index 2 : index
      %47 = linalg.index 3 : index
      %c3_14 = arith.constant 3 : index
      %48 = arith.subi %c3_14, %47 : index
      %extracted = tensor.extract %15[%44, %45, %46, %48] : tensor<1x3x3x4xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x3x3x4xf32>
    %17 = tensor.empty() : tensor<1x3x3x8xf32>
    %18 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%17 : tensor<1x3x3x8xf32>) attrs =  {rabbet.op = "concat"} {
    ^bb0(%out: f32):
      %44 = linalg.index 0 : index
      %45 = linalg.index 1 : index
      %46 = linalg.index 2 : index
      %47 = linalg.index 3 : index
      %cst_14 = arith.constant 0.000000e+00 : f32
      %c4_15 = arith.constant 4 : index
      %48 = arith.cmpi slt, %47, %c4_15 : index
      %49 = scf.if %48 -> (f32) {
        %extracted = tensor.extract %15[%44, %45, %46, %47] : tensor<1x3x3x4xf32>
        scf.yield %extracted : f32
      } else {
        scf.yield %cst_14 : f32
      }
      %c4_16 = arith.constant 4 : index
      %50 = arith.cmpi sge, %47, %c4_16 : index
      %c4_17 = arith.constant 4 : index
      %51 = arith.subi %47, %c4_17 : index
      %52 = scf.if %50 -> (f32) {
        %extracted = tensor.extract %16[%44, %45, %46, %51] : tensor<1x3x3x4xf32>
        scf.yield %extracted : f32
      } else {
        scf.yield %49 : f32
      }
      linalg.yield %52 : f32
    } -> tensor<1x3x3x8xf32>
    %19 = tensor.empty() : tensor<1x8x3x3xf32>
    %20 = linalg.generic {indexing_maps = [#map12, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%18 : tensor<1x3x3x8xf32>) outs(%19 : tensor<1x8x3x3xf32>) attrs =  {rabbet.op = "transpose"} {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<1x8x3x3xf32>
    %cst_12 = arith.constant 0xFF800000 : f32
    %21 = tensor.empty() : tensor<1x3x3xf32>
    %22 = linalg.fill ins(%cst_12 : f32) outs(%21 : tensor<1x3x3xf32>) -> tensor<1x3x3xf32>
    %23 = linalg.generic {indexing_maps = [#map1, #map13], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%15 : tensor<1x3x3x4xf32>) outs(%22 : tensor<1x3x3xf32>) attrs =  {rabbet.op = "arg_reduce"} {
    ^bb0(%in: f32, %out: f32):
      %44 = arith.maximumf %out, %in : f32
      linalg.yield %44 : f32
    } -> tensor<1x3x3xf32>
    %24 = linalg.generic {indexing_maps = [#map13, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%23 : tensor<1x3x3xf32>) outs(%13 : tensor<1x3x3x4xf32>) attrs =  {rabbet.op = "arg_reduce"} {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<1x3x3x4xf32>
    %25 = tensor.empty() : tensor<4xi64>
    %26 = linalg.generic {indexing_maps = [#map14], iterator_types = ["parallel"]} outs(%25 : tensor<4xi64>) attrs =  {rabbet.op = "arg_reduce"} {
    ^bb0(%out: i64):
      %44 = linalg.index 0 : index
      %45 = arith.index_cast %44 : index to i64
      linalg.yield %45 : i64
    } -> tensor<4xi64>
    %27 = tensor.empty() : tensor<1x3x3x4xi64>
    %28 = linalg.generic {indexing_maps = [#map15, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%26 : tensor<4xi64>) outs(%27 : tensor<1x3x3x4xi64>) attrs =  {rabbet.op = "arg_reduce"} {
    ^bb0(%in: i64, %out: i64):
      linalg.yield %in : i64
    } -> tensor<1x3x3x4xi64>
    %29 = linalg.generic {indexing_maps = [#map1, #map1, #map1, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%15, %24, %28 : tensor<1x3x3x4xf32>, tensor<1x3x3x4xf32>, tensor<1x3x3x4xi64>) outs(%27 : tensor<1x3x3x4xi64>) attrs =  {rabbet.op = "arg_reduce"} {
    ^bb0(%in: f32, %in_14: f32, %in_15: i64, %out: i64):
      %44 = arith.cmpf oeq, %in, %in_14 : f32
      %45 = arith.cmpf une, %in, %in : f32
      %46 = arith.ori %44, %45 : i1
      %c9223372036854775807_i64_16 = arith.constant 9223372036854775807 : i64
      %47 = arith.select %46, %in_15, %c9223372036854775807_i64_16 : i64
      linalg.yield %47 : i64
    } -> tensor<1x3x3x4xi64>
    %c9223372036854775807_i64 = arith.constant 9223372036854775807 : i64
    %30 = tensor.empty() : tensor<1x3x3xi64>
    %31 = linalg.fill ins(%c9223372036854775807_i64 : i64) outs(%30 : tensor<1x3x3xi64>) -> tensor<1x3x3xi64>
    %32 = linalg.generic {indexing_maps = [#map1, #map13], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%29 : tensor<1x3x3x4xi64>) outs(%31 : tensor<1x3x3xi64>) attrs =  {rabbet.op = "arg_reduce"} {
    ^bb0(%in: i64, %out: i64):
      %44 = arith.minsi %out, %in : i64
      linalg.yield %44 : i64
    } -> tensor<1x3x3xi64>
    %33 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%15 : tensor<1x3x3x4xf32>) outs(%13 : tensor<1x3x3x4xf32>) attrs =  {rabbet.op = "abs"} {
    ^bb0(%in: f32, %out: f32):
      %44 = math.absf %in : f32
      linalg.yield %44 : f32
    } -> tensor<1x3x3x4xf32>
    %34 = tensor.empty() : tensor<1x3x3x4xui8>
    %35 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%33 : tensor<1x3x3x4xf32>) outs(%34 : tensor<1x3x3x4xui8>) attrs =  {rabbet.op = "cast"} {
    ^bb0(%in: f32, %out: ui8):
      %cst_14 = arith.constant 0.000000e+00 : f32
      %44 = arith.cmpf ogt, %in, %cst_14 : f32
      %cst_15 = arith.constant 2.560000e+02 : f32
      %45 = arith.cmpf olt, %in, %cst_15 : f32
      %46 = arith.andi %44, %45 : i1
      %cst_16 = arith.constant 0.000000e+00 : f32
      %47 = arith.select %46, %in, %cst_16 : f32
      %48 = arith.fptosi %47 : f32 to i32
      %49 = arith.trunci %48 : i32 to i8
      %cst_17 = arith.constant 2.560000e+02 : f32
      %50 = arith.cmpf oge, %in, %cst_17 : f32
      %cst_18 = arith.constant 0.000000e+00 : f32
      %51 = arith.cmpf ole, %in, %cst_18 : f32
      %c0_i8 = arith.constant 0 : i8
      %52 = arith.select %51, %c0_i8, %49 : i8
      %c-1_i8 = arith.constant -1 : i8
      %53 = arith.select %50, %c-1_i8, %52 : i8
      %54 = builtin.unrealized_conversion_cast %53 : i8 to ui8
      linalg.yield %54 : ui8
    } -> tensor<1x3x3x4xui8>
    %cst_13 = arith.constant dense<1> : tensor<ui8>
    %36 = linalg.generic {indexing_maps = [#map5, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%cst_13 : tensor<ui8>) outs(%34 : tensor<1x3x3x4xui8>) attrs =  {rabbet.op = "broadcast"} {
    ^bb0(%in: ui8, %out: ui8):
      linalg.yield %in : ui8
    } -> tensor<1x3x3x4xui8>
    %37 = linalg.generic {indexing_maps = [#map1, #map1, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%35, %36 : tensor<1x3x3x4xui8>, tensor<1x3x3x4xui8>) outs(%34 : tensor<1x3x3x4xui8>) attrs =  {rabbet.op = "add"} {
    ^bb0(%in: ui8, %in_14: ui8, %out: ui8):
      %44 = builtin.unrealized_conversion_cast %in : ui8 to i8
      %45 = builtin.unrealized_conversion_cast %in_14 : ui8 to i8
      %46 = arith.addi %44, %45 : i8
      %47 = builtin.unrealized_conversion_cast %46 : i8 to ui8
      linalg.yield %47 : ui8
    } -> tensor<1x3x3x4xui8>
    %38 = tensor.empty() : tensor<1x4x3x3xui8>
    %39 = linalg.generic {indexing_maps = [#map12, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%37 : tensor<1x3x3x4xui8>) outs(%38 : tensor<1x4x3x3xui8>) attrs =  {rabbet.op = "transpose"} {
    ^bb0(%in: ui8, %out: ui8):
      linalg.yield %in : ui8
    } -> tensor<1x4x3x3xui8>
    %40 = tensor.empty() : tensor<1x3x3x4xf16>
    %41 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%15 : tensor<1x3x3x4xf32>) outs(%40 : tensor<1x3x3x4xf16>) attrs =  {rabbet.op = "cast"} {
    ^bb0(%in: f32, %out: f16):
      %44 = arith.truncf %in : f32 to f16
      linalg.yield %44 : f16
    } -> tensor<1x3x3x4xf16>
    %42 = tensor.empty() : tensor<1x4x3x3xf16>
    %43 = linalg.generic {indexing_maps = [#map12, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%41 : tensor<1x3x3x4xf16>) outs(%42 : tensor<1x4x3x3xf16>) attrs =  {rabbet.op = "transpose"} {
    ^bb0(%in: f16, %out: f16):
      linalg.yield %in : f16
    } -> tensor<1x4x3x3xf16>
    return %20, %32, %39, %43 : tensor<1x8x3x3xf32>, tensor<1x3x3xi64>, tensor<1x4x3x3xui8>, tensor<1x4x3x3xf16>
  }
}
