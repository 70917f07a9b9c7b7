#map = affine_map<(d0, d1) -> (d0, d1)>
#map1 = affine_map<(d0, d1) -> ()>
#map2 = affine_map<(d0, d1, d2) -> (d0, d1)>
#map3 = affine_map<(d0, d1, d2) -> (d0, d1, d2)>
#map4 = affine_map<(d0, d1, d2) -> ()>
#map5 = affine_map<(d0, d1, d2, d3) -> (d0, d2, d1, d3)>
#map6 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map7 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d3)>
#map8 = affine_map<(d0, d1, d2, d3) -> (d3, d2)>
#map9 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>
module attributes {rabbet.phase = "kernels"} {
  func.func private @gather_0(%arg0: tensor<?x?xi64, #rabbet.shape<[batch, seq]>>) -> tensor<i64> attributes {rabbet.kernel} {
    %c-9223372036854775808_i64 = arith.constant -9223372036854775808 : i64
    %0 = tensor.empty() : tensor<i64>
    %1 = linalg.fill ins(%c-9223372036854775808_i64 : i64) outs(%0 : tensor<i64>) -> tensor<i64>
    %2 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["reduction", "reduction"]} ins(%arg0 : tensor<?x?xi64, #rabbet.shape<[batch, seq]>>) outs(%1 : tensor<i64>) attrs =  {rabbet.op = "gather"} {
    ^bb0(%in: i64, %out: i64):
      %c20 = arith.constant 20 : index
      %3 = arith.index_cast %c20 : index to i64
      %c0_i64 = arith.constant 0 : i64
      %4 = arith.subi %c0_i64, %3 : i64
      %5 = arith.cmpi sge, %in, %4 : i64
      %6 = arith.cmpi slt, %in, %3 : i64
      %7 = arith.andi %5, %6 : i1
      %c-9223372036854775807_i64 = arith.constant -9223372036854775807 : i64
      %8 = arith.maxsi %in, %c-9223372036854775807_i64 : i64
      %c-9223372036854775808_i64_0 = arith.constant -9223372036854775808 : i64
      %9 = arith.select %7, %c-9223372036854775808_i64_0, %8 : i64
      %10 = arith.maxsi %out, %9 : i64
      linalg.yield %10 : i64
    } -> tensor<i64>
    return %2 : tensor<i64>
  }
  func.func private @normalize_gather_1(%arg0: tensor<?x?xi64, #rabbet.shape<[batch, seq]>>, %arg1: tensor<20x16xf32> {rabbet.constant}) -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>> attributes {rabbet.kernel} {
    %0 = rabbet.dim {value = batch} : index
    %1 = rabbet.dim {value = seq} : index
    %2 = tensor.empty(%0, %1) : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %3 = linalg.generic {indexing_maps = [#map2, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%arg0 : tensor<?x?xi64, #rabbet.shape<[batch, seq]>>) outs(%2 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) attrs =  {rabbet.op = "gather"} {
    ^bb0(%in: i64, %out: f32):
      %c20 = arith.constant 20 : index
      %19 = arith.index_cast %c20 : index to i64
      %c0_i64 = arith.constant 0 : i64
      %20 = arith.cmpi slt, %in, %c0_i64 : i64
      %21 = arith.addi %in, %19 : i64
      %22 = arith.select %20, %21, %in : i64
      %c1_i64 = arith.constant 1 : i64
      %23 = arith.subi %19, %c1_i64 : i64
      %24 = arith.minsi %22, %23 : i64
      %c0_i64_1 = arith.constant 0 : i64
      %25 = arith.maxsi %24, %c0_i64_1 : i64
      %26 = arith.index_cast %25 : i64 to index
      %27 = linalg.index 2 : index
      %extracted = tensor.extract %arg1[%26, %27] : tensor<20x16xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %cst = arith.constant 0.000000e+00 : f32
    %4 = rabbet.dim {value = batch} : index
    %5 = rabbet.dim {value = seq} : index
    %6 = tensor.empty(%4, %5) : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>
    %7 = linalg.fill ins(%cst : f32) outs(%6 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) -> tensor<?x?xf32, #rabbet.shape<[batch, seq]>>
    %8 = linalg.generic {indexing_maps = [#map3, #map2], iterator_types = ["parallel", "parallel", "reduction"]} ins(%3 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) outs(%7 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) attrs =  {rabbet.op = "normalize"} {
    ^bb0(%in: f32, %out: f32):
      %19 = arith.addf %out, %in : f32
      linalg.yield %19 : f32
    } -> tensor<?x?xf32, #rabbet.shape<[batch, seq]>>
    %9 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%8 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) outs(%6 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) attrs =  {rabbet.op = "normalize"} {
    ^bb0(%in: f32, %out: f32):
      %cst_1 = arith.constant 1.600000e+01 : f32
      %19 = arith.divf %in, %cst_1 : f32
      linalg.yield %19 : f32
    } -> tensor<?x?xf32, #rabbet.shape<[batch, seq]>>
    %10 = linalg.generic {indexing_maps = [#map2, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%9 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) outs(%2 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) attrs =  {rabbet.op = "normalize"} {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %11 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%3, %10 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>, tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) outs(%2 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) attrs =  {rabbet.op = "normalize"} {
    ^bb0(%in: f32, %in_1: f32, %out: f32):
      %19 = arith.subf %in, %in_1 : f32
      linalg.yield %19 : f32
    } -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %12 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%11 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) outs(%2 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) attrs =  {rabbet.op = "normalize"} {
    ^bb0(%in: f32, %out: f32):
      %19 = arith.mulf %in, %in : f32
      linalg.yield %19 : f32
    } -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %cst_0 = arith.constant 0.000000e+00 : f32
    %13 = linalg.fill ins(%cst_0 : f32) outs(%6 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) -> tensor<?x?xf32, #rabbet.shape<[batch, seq]>>
    %14 = linalg.generic {indexing_maps = [#map3, #map2], iterator_types = ["parallel", "parallel", "reduction"]} ins(%12 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) outs(%13 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) attrs =  {rabbet.op = "normalize"} {
    ^bb0(%in: f32, %out: f32):
      %19 = arith.addf %out, %in : f32
      linalg.yield %19 : f32
    } -> tensor<?x?xf32, #rabbet.shape<[batch, seq]>>
    %15 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%14 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) outs(%6 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) attrs =  {rabbet.op = "normalize"} {
    ^bb0(%in: f32, %out: f32):
      %cst_1 = arith.constant 1.600000e+01 : f32
      %19 = arith.divf %in, %cst_1 : f32
      linalg.yield %19 : f32
    } -> tensor<?x?xf32, #rabbet.shape<[batch, seq]>>
    %16 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%15 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) outs(%6 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) attrs =  {rabbet.op = "normalize"} {
    ^bb0(%in: f32, %out: f32):
      %cst_1 = arith.constant 9.99999974E-6 : f32
      %19 = arith.addf %in, %cst_1 : f32
      %20 = math.sqrt %19 : f32
      %cst_2 = arith.constant 1.000000e+00 : f32
      %21 = arith.divf %cst_2, %20 : f32
      linalg.yield %21 : f32
    } -> tensor<?x?xf32, #rabbet.shape<[batch, seq]>>
    %17 = linalg.generic {indexing_maps = [#map2, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%16 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) outs(%2 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) attrs =  {rabbet.op = "normalize"} {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %18 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%11, %17 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>, tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) outs(%2 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) attrs =  {rabbet.op = "normalize"} {
    ^bb0(%in: f32, %in_1: f32, %out: f32):
      %19 = arith.mulf %in, %in_1 : f32
      linalg.yield %19 : f32
    } -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    return %18 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
  }
  func.func private @attention_add_max_2(%arg0: tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>> attributes {rabbet.kernel} {
    %cst = arith.constant dense<5.000000e-01> : tensor<f32>
    %0 = rabbet.dim {value = batch} : index
    %1 = rabbet.dim {value = seq} : index
    %2 = tensor.empty(%0, %1) : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %3 = linalg.generic {indexing_maps = [#map4, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%cst : tensor<f32>) outs(%2 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) attrs =  {rabbet.op = "broadcast"} {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %4 = rabbet.dim {value = batch} : index
    %5 = rabbet.dim {value = seq} : index
    %c2 = arith.constant 2 : index
    %c8 = arith.constant 8 : index
    %from_elements = tensor.from_elements %4, %5, %c2, %c8 : tensor<4xindex>
    %reshape = tensor.reshape %arg0(%from_elements) : (tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>, tensor<4xindex>) -> tensor<?x?x2x8xf32, #rabbet.shape<[batch, seq, 2, 8]>>
    %6 = rabbet.dim {value = batch} : index
    %7 = rabbet.dim {value = seq} : index
    %8 = tensor.empty(%6, %7) : tensor<?x2x?x8xf32, #rabbet.shape<[batch, 2, seq, 8]>>
    %9 = linalg.generic {indexing_maps = [#map5, #map6], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%reshape : tensor<?x?x2x8xf32, #rabbet.shape<[batch, seq, 2, 8]>>) outs(%8 : tensor<?x2x?x8xf32, #rabbet.shape<[batch, 2, seq, 8]>>) attrs =  {rabbet.op = "transpose"} {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<?x2x?x8xf32, #rabbet.shape<[batch, 2, seq, 8]>>
    %10 = rabbet.attention %9, %9, %9 {scale = 0.35355339059327373 : f64, zero_masked_rows = false} : tensor<?x2x?x8xf32, #rabbet.shape<[batch, 2, seq, 8]>>
    %11 = rabbet.dim {value = batch} : index
    %12 = rabbet.dim {value = seq} : index
    %13 = tensor.empty(%11, %12) : tensor<?x?x2x8xf32, #rabbet.shape<[batch, seq, 2, 8]>>
    %14 = linalg.generic {indexing_maps = [#map5, #map6], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%10 : tensor<?x2x?x8xf32, #rabbet.shape<[batch, 2, seq, 8]>>) outs(%13 : tensor<?x?x2x8xf32, #rabbet.shape<[batch, seq, 2, 8]>>) attrs =  {rabbet.op = "transpose"} {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<?x?x2x8xf32, #rabbet.shape<[batch, seq, 2, 8]>>
    %15 = rabbet.dim {value = batch} : index
    %16 = rabbet.dim {value = seq} : index
    %c16 = arith.constant 16 : index
    %from_elements_0 = tensor.from_elements %15, %16, %c16 : tensor<3xindex>
    %reshape_1 = tensor.reshape %14(%from_elements_0) : (tensor<?x?x2x8xf32, #rabbet.shape<[batch, seq, 2, 8]>>, tensor<3xindex>) -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %17 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%reshape_1, %arg0 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>, tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) outs(%2 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) attrs =  {rabbet.op = "add"} {
    ^bb0(%in: f32, %in_5: f32, %out: f32):
      %27 = arith.addf %in, %in_5 : f32
      linalg.yield %27 : f32
    } -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %cst_2 = arith.constant dense<-1.000000e+03> : tensor<f32>
    %18 = linalg.generic {indexing_maps = [#map4, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%cst_2 : tensor<f32>) outs(%2 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) attrs =  {rabbet.op = "broadcast"} {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %19 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%17, %18 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>, tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) outs(%2 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) attrs =  {rabbet.op = "max"} {
    ^bb0(%in: f32, %in_5: f32, %out: f32):
      %27 = arith.maximumf %in, %in_5 : f32
      linalg.yield %27 : f32
    } -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %20 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%3, %19 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>, tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) outs(%2 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) attrs =  {rabbet.op = "mul"} {
    ^bb0(%in: f32, %in_5: f32, %out: f32):
      %27 = arith.mulf %in, %in_5 : f32
      linalg.yield %27 : f32
    } -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %cst_3 = arith.constant dense<1.000000e+00> : tensor<f32>
    %21 = linalg.generic {indexing_maps = [#map4, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%cst_3 : tensor<f32>) outs(%2 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) attrs =  {rabbet.op = "broadcast"} {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %cst_4 = arith.constant dense<0.707106769> : tensor<f32>
    %22 = linalg.generic {indexing_maps = [#map4, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%cst_4 : tensor<f32>) outs(%2 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) attrs =  {rabbet.op = "broadcast"} {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %23 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%17, %22 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>, tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) outs(%2 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) attrs =  {rabbet.op = "mul"} {
    ^bb0(%in: f32, %in_5: f32, %out: f32):
      %27 = arith.mulf %in, %in_5 : f32
      linalg.yield %27 : f32
    } -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %24 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%23 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) outs(%2 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) attrs =  {rabbet.op = "erf"} {
    ^bb0(%in: f32, %out: f32):
      %27 = math.erf %in : f32
      linalg.yield %27 : f32
    } -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %25 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%21, %24 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>, tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) outs(%2 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) attrs =  {rabbet.op = "add"} {
    ^bb0(%in: f32, %in_5: f32, %out: f32):
      %27 = arith.addf %in, %in_5 : f32
      linalg.yield %27 : f32
    } -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %26 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%20, %25 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>, tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) outs(%2 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) attrs =  {rabbet.op = "mul"} {
    ^bb0(%in: f32, %in_5: f32, %out: f32):
      %27 = arith.mulf %in, %in_5 : f32
      linalg.yield %27 : f32
    } -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    return %26 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
  }
  func.func private @matmul_3(%arg0: tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>, %arg1: tensor<16x20xf32> {rabbet.constant}) -> tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>> attributes {rabbet.kernel} {
    %cst = arith.constant 0.000000e+00 : f32
    %0 = rabbet.dim {value = batch} : index
    %1 = rabbet.dim {value = seq} : index
    %2 = tensor.empty(%0, %1) : tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>
    %3 = linalg.fill ins(%cst : f32) outs(%2 : tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>) -> tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>
    %4 = linalg.generic {indexing_maps = [#map7, #map8, #map9], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>, tensor<16x20xf32>) outs(%3 : tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>) attrs =  {rabbet.op = "matmul"} {
    ^bb0(%in: f32, %in_0: f32, %out: f32):
      %5 = arith.mulf %in, %in_0 : f32
      %6 = arith.addf %out, %5 : f32
      linalg.yield %6 : f32
    } -> tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>
    return %4 : tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>
  }
  func.func private @softmax_4(%arg0: tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>) -> tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>> attributes {rabbet.kernel} {
    %cst = arith.constant 0xFF800000 : f32
    %0 = rabbet.dim {value = batch} : index
    %1 = rabbet.dim {value = seq} : index
    %2 = tensor.empty(%0, %1) : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>
    %3 = linalg.fill ins(%cst : f32) outs(%2 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) -> tensor<?x?xf32, #rabbet.shape<[batch, seq]>>
    %4 = linalg.generic {indexing_maps = [#map3, #map2], iterator_types = ["parallel", "parallel", "reduction"]} ins(%arg0 : tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>) outs(%3 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) attrs =  {rabbet.op = "softmax"} {
    ^bb0(%in: f32, %out: f32):
      %15 = arith.maximumf %out, %in : f32
      linalg.yield %15 : f32
    } -> tensor<?x?xf32, #rabbet.shape<[batch, seq]>>
    %5 = rabbet.dim {value = batch} : index
    %6 = rabbet.dim {value = seq} : index
    %7 = tensor.empty(%5, %6) : tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>
    %8 = linalg.generic {indexing_maps = [#map2, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%4 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) outs(%7 : tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>) attrs =  {rabbet.op = "softmax"} {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>
    %9 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%arg0, %8 : tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>, tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>) outs(%7 : tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>) attrs =  {rabbet.op = "softmax"} {
    ^bb0(%in: f32, %in_1: f32, %out: f32):
      %15 = arith.subf %in, %in_1 : f32
      %16 = math.exp %15 : f32
      linalg.yield %16 : f32
    } -> tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>
    %cst_0 = arith.constant 0.000000e+00 : f32
    %10 = linalg.fill ins(%cst_0 : f32) outs(%2 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) -> tensor<?x?xf32, #rabbet.shape<[batch, seq]>>
    %11 = linalg.generic {indexing_maps = [#map3, #map2], iterator_types = ["parallel", "parallel", "reduction"]} ins(%9 : tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>) outs(%10 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) attrs =  {rabbet.op = "softmax"} {
    ^bb0(%in: f32, %out: f32):
      %15 = arith.addf %out, %in : f32
      linalg.yield %15 : f32
    } -> tensor<?x?xf32, #rabbet.shape<[batch, seq]>>
    %12 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%11 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) outs(%2 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) attrs =  {rabbet.op = "softmax"} {
    ^bb0(%in: f32, %out: f32):
      %cst_1 = arith.constant 1.000000e+00 : f32
      %15 = arith.divf %cst_1, %in : f32
      linalg.yield %15 : f32
    } -> tensor<?x?xf32, #rabbet.shape<[batch, seq]>>
    %13 = linalg.generic {indexing_maps = [#map2, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%12 : tensor<?x?xf32, #rabbet.shape<[batch, seq]>>) outs(%7 : tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>) attrs =  {rabbet.op = "softmax"} {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>
    %14 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel"]} ins(%9, %13 : tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>, tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>) outs(%7 : tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>) attrs =  {rabbet.op = "softmax"} {
    ^bb0(%in: f32, %in_1: f32, %out: f32):
      %15 = arith.mulf %in, %in_1 : f32
      linalg.yield %15 : f32
    } -> tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>
    return %14 : tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>
  }
  func.func @encoder(%arg0: tensor<?x?xi64, #rabbet.shape<[batch, seq]>> {rabbet.name = "ids"}) -> (tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>> {rabbet.name = "logits"}) {
    %cst = arith.constant dense_resource<weight0> : tensor<20x16xf32>
    %cst_0 = arith.constant dense_resource<weight3> : tensor<16x20xf32>
    %0 = call @gather_0(%arg0) : (tensor<?x?xi64, #rabbet.shape<[batch, seq]>>) -> tensor<i64>
    rabbet.check_index %0 {bound = 20} : tensor<i64>
    %1 = call @normalize_gather_1(%arg0, %cst) : (tensor<?x?xi64, #rabbet.shape<[batch, seq]>>, tensor<20x16xf32>) -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %2 = call @attention_add_max_2(%1) : (tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>) -> tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>
    %3 = call @matmul_3(%2, %cst_0) : (tensor<?x?x16xf32, #rabbet.shape<[batch, seq, 16]>>, tensor<16x20xf32>) -> tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>
    %4 = call @softmax_4(%3) : (tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>) -> tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>
    return %4 : tensor<?x?x20xf32, #rabbet.shape<[batch, seq, 20]>>
  }
}

{-#
  dialect_resources: {
    builtin: {
      weight0: "0x040000006CBF003E7F4607BEBDF2233FDFD5D63DA12109BFFD22B93E79E9A63FE673723FFE2734BF55F9A1BFEA8E1FBF6E45293D4ECD14C0EC0A60BE037A9FBFE0753BBF8F540BBF18F2A1BE3DC1D23E1471853F979E03BE46E8AE3F334A2ABF21F9B33ED249673F8589C03DF8553EBF32F66BBF0A5BEABED57A613E2B3B81BF1F3256BEE20B23BEDB740A3F9ACF5B3E69F3B53E506127BF70B904BE9EB2483FC028BF3F0F29A1BF41C8C13FA545AC3F0604483FBA66873E7EBAA0BE6CA0BA3FBFE9FA3FF99BE63F5255A83F91FAB63E2FAA9ABFFAF391BBBE0E283F07E9A4BF704DCA3E1817DC3EDB2F323F2D9197BF576529BF7174DFBE12BC95BF9BA3DE3F03E8FDBEB56EA83E9F6384BE3DAFCA3F9701A93F6623223F4E060DC0551C553D0F062F3FD081803F282F1EBFAB37E93FE203A9BFE75929BF705F6F3F7EED483D332700402D0B413E021922BF0150C1BEADAA8BBF068BA3BFA662213F48C7143F1AB4A53FD82D41BFAC34D83F7B2493BE3686C93F1B96DDBEA2483CBFBDC77F3EA806843FB2DF243E38E515BF16ADABBF0465B3BFD3AF003FD55D7D3FD73C28BECA8489BFB17F5F3FF3E3A3BFA18B36BF07FB1E3F500210C03CD2C53E6AE614BF09CEDF3D67099BBD13F74E3E41B5313F852442BFBDE2B53F48E1393FDDFE573F431A953F629F493F8A15583FD3D09A3D87A0B6BF43490ABEE9FE44BF671CB6BFED53843E758C11BFA2D083BF0F8185BFF76D893EDAA3B73E4946A93F5AFA63BC015B853F6A7DB33FA138933F246117C082459D3FACE2AD3E8FF8D83E8511BE3EBFF8C33E438AA33E7CC3B7BEC968F3BFAF0EDFBD5FC14DBFCB428A3F34D993BE21F5AA3DC77F59BF27B802BF2BF53CBCC620BEBF66F3993E693CD9BDABC597BFA67C19C06257033FEF5C98BEA2AE07BF85D271BE4982E83F1AFC4BBD7165B13D6758BEBF02DCD23F7EE06A3F5291883F7B44433DE3A96A3FBEECBD3EF6F91C3F79D81BBE5CA8BCBF80B1833FC2ACF7BFF5B175BE586E51BE717C85BFA3F51C3F3B234DBE35ADDFBE5914053F2B02F4BE19CAB13FEBF1B33EC6DBF2BEADDDF8BF7564A7BF451D8B3F35464FBDC5F590BE1256D23FDA2DA4BFABED15BF03F7F1BE331A163F71DD29BFF4081DBF8975CDBFA4B63A3F265F4E3FA7E7F3BE9642273E6E75A5BF7E91F1BEB260B03FFFFC0A3EFFDC1340778549BF858D143FAE3248BE70D9103F454DECBBAEAA0FBF221C5EBFF239444016679EBDF81001C0B00A26BF03942D3F8D0000BF1A23AE3F964E803FA9FE1BBE4AC6F1BE529D80BF023133BFF48FBCBFA8299A3F159CCB3F22C9A0BF634197BF995EE2BF27BF76BF39CE46C0323692BF5301A63FFDFBB0BE08C65A3F275AFABE8C5DE13FCDFF4B3ECE95C3BEEA5A23402D21A6BE0C519CBF7FC14E3E7D111FBD537D883F33F06BBFEE014E3FB94D5A3F8EED2ABF7029273E29AC54BFB82116407E4234BF60F9E7BE616D88BFCF36B1BEAF8BC0BBD48D443FDA481CBF873B3EBE864FB5BFA2D053BF275F30407547853F680B48BFD52FABBFCCBF79BF08B1B1BCBA3E0E3D6B8E3EBF79AEA4BF8010B63F5143E73E61C7BFBE03F561BE4F8F07BF2BE83BC01CE0EC3D990789BFF65780BF3DE823BF20783B3FF4D395BF8996B7BF58CD233F521E413FAE7C75BF4BF90F3FD95095BEF8429A3E2567A1BF9238553F64049A3F3B17233F5EEF0E3FF56C71C04371853EB272D0BC199316BE8F6D21BF62C6623D0D01D33E3E0F87BED238EDBE93689D3FAB7C8DBF20DC833F540E353EFAE64DBF827894BEB3846BBF07D12C3F",
      weight3: "0x040000006CBF003E8F540BBFE20B23BEF99BE63FB56EA83E2D0B413EB2DF243E67099BBD758C11BF438AA33E6257033F5CA8BCBF451D8B3F7E91F1BE8D0000BF5301A63F8EED2ABF680B48BF3DE823BF4371853E7F4607BE18F2A1BEDB740A3F5255A83F9F6384BE021922BF38E515BF13F74E3EA2D083BF7CC3B7BEEF5C98BE80B1833F35464FBDB260B03F1A23AE3FFDFBB0BE7029273ED52FABBF20783B3FB272D0BCBDF2233F3DC1D23E9ACF5B3E91FAB63E3DAFCA3F0150C1BE16ADABBF41B5313F0F8185BFC968F3BFA2AE07BFC2ACF7BFC5F590BEFFFC0A3E964E803F08C65A3F29AC54BFCCBF79BFF4D395BF199316BEDFD5D63D1471853F69F3B53E2FAA9ABF9701A93FADAA8BBF0465B3BF852442BFF76D893EAF0EDFBD85D271BEF5B175BE1256D23FFFDC1340A9FE1BBE275AFABEB821164008B1B1BC8996B7BF8F6D21BFA12109BF979E03BE506127BFFAF391BB6623223F068BA3BFD3AF003FBDE2B53FDAA3B73E5FC14DBF4982E83F586E51BEDA2DA4BF778549BF4AC6F1BE8C5DE13F7E4234BFBA3E0E3D58CD233F62C6623DFD22B93E46E8AE3F70B904BEBE0E283F4E060DC0A662213FD55D7D3F48E1393F4946A93FCB428A3F1AFC4BBD717C85BFABED15BF858D143F529D80BFCDFF4B3E60F9E7BE6B8E3EBF521E413F0D01D33E79E9A63F334A2ABF9EB2483F07E9A4BF551C553D48C7143FD73C28BEDDFE573F5AFA63BC34D993BE7165B13DA3F51C3F03F7F1BEAE3248BE023133BFCE95C3BE616D88BF79AEA4BFAE7C75BF3E0F87BEE673723F21F9B33EC028BF3F704DCA3E0F062F3F1AB4A53FCA8489BF431A953F015B853F21F5AA3D6758BEBF3B234DBE331A163F70D9103FF48FBCBFEA5A2340CF36B1BE8010B63F4BF90F3FD238EDBEFE2734BFD249673F0F29A1BF1817DC3ED081803FD82D41BFB17F5F3F629F493F6A7DB33FC77F59BF02DCD23F35ADDFBE71DD29BF454DECBBA8299A3F2D21A6BEAF8BC0BB5143E73ED95095BE93689D3F55F9A1BF8589C03D41C8C13FDB2F323F282F1EBFAC34D83FF3E3A3BF8A15583FA138933F27B802BF7EE06A3F5914053FF4081DBFAEAA0FBF159CCB3F0C519CBFD48D443F61C7BFBEF8429A3EAB7C8DBFEA8E1FBFF8553EBFA545AC3F2D9197BFAB37E93F7B2493BEA18B36BFD3D09A3D246117C02BF53CBC5291883F2B02F4BE8975CDBF221C5EBF22C9A0BF7FC14E3EDA481CBF03F561BE2567A1BF20DC833F6E45293D32F66BBF0604483F576529BFE203A9BF3686C93F07FB1E3F87A0B6BF82459D3FC620BEBF7B44433D19CAB13FA4B63A3FF2394440634197BF7D111FBD873B3EBE4F8F07BF9238553F540E353E4ECD14C00A5BEABEBA66873E7174DFBEE75929BF1B96DDBE500210C043490ABEACE2AD3E66F3993EE3A96A3FEBF1B33E265F4E3F16679EBD995EE2BF537D883F864FB5BF2BE83BC064049A3FFAE64DBFEC0A60BED57A613E7EBAA0BE12BC95BF705F6F3FA2483CBF3CD2C53EE9FE44BF8FF8D83E693CD9BDBEECBD3EC6DBF2BEA7E7F3BEF81001C027BF76BF33F06BBFA2D053BF1CE0EC3D3B17233F827894BE037A9FBF2B3B81BF6CA0BA3F9BA3DE3F7EED483DBDC77F3E6AE614BF671CB6BF8511BE3EABC597BFF6F91C3FADDDF8BF9642273EB00A26BF39CE46C0EE014E3F275F3040990789BF5EEF0E3FB3846BBFE0753BBF1F3256BEBFE9FA3F03E8FDBE33270040A806843F09CEDF3DED53843EBFF8C33EA67C19C079D81BBE7564A7BF6E75A5BF03942D3F323692BFB94D5A3F7547853FF65780BFF56C71C007D12C3F"
    }
  }
#-}
