#map = affine_map<(d0) -> (d0)>
#map1 = affine_map<() -> ()>
#map2 = affine_map<(d0) -> ()>
module attributes {rabbet.phase = "kernels"} {
  func.func private @sort_0(%arg0: tensor<?xf32, #rabbet.shape<[n]>>) -> (tensor<?xi64, #rabbet.shape<[n]>>, tensor<?xf32, #rabbet.shape<[n]>>) attributes {rabbet.kernel} {
    %values, %indices = rabbet.sort %arg0 {axis = 0, descending = false} : (tensor<?xf32, #rabbet.shape<[n]>>) -> (tensor<?xf32, #rabbet.shape<[n]>>, tensor<?xi64, #rabbet.shape<[n]>>)
    return %indices, %values : tensor<?xi64, #rabbet.shape<[n]>>, tensor<?xf32, #rabbet.shape<[n]>>
  }
  func.func private @neg_1(%arg0: tensor<?xf32, #rabbet.shape<[n]>>) -> tensor<?xf32, #rabbet.shape<[n]>> attributes {rabbet.kernel} {
    %0 = rabbet.dim {value = n} : index
    %1 = tensor.empty(%0) : tensor<?xf32, #rabbet.shape<[n]>>
    %2 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%arg0 : tensor<?xf32, #rabbet.shape<[n]>>) outs(%1 : tensor<?xf32, #rabbet.shape<[n]>>) attrs =  {rabbet.op = "neg"} {
    ^bb0(%in: f32, %out: f32):
      %3 = arith.negf %in : f32
      linalg.yield %3 : f32
    } -> tensor<?xf32, #rabbet.shape<[n]>>
    return %2 : tensor<?xf32, #rabbet.shape<[n]>>
  }
  func.func private @compare_2(%arg0: tensor<i64>, %arg1: tensor<i64>) -> tensor<i1> attributes {rabbet.kernel} {
    %0 = tensor.empty() : tensor<i1>
    %1 = linalg.generic {indexing_maps = [#map1, #map1, #map1], iterator_types = []} ins(%arg0, %arg1 : tensor<i64>, tensor<i64>) outs(%0 : tensor<i1>) attrs =  {rabbet.op = "compare"} {
    ^bb0(%in: i64, %in_0: i64, %out: i1):
      %2 = arith.cmpi slt, %in, %in_0 : i64
      linalg.yield %2 : i1
    } -> tensor<i1>
    return %1 : tensor<i1>
  }
  func.func private @scan_3(%arg0: tensor<?xf32, #rabbet.shape<[n]>>) -> tensor<?xf32, #rabbet.shape<[n]>> attributes {rabbet.kernel} {
    %0 = rabbet.scan %arg0 {axis = 0, kind = "sum"} : tensor<?xf32, #rabbet.shape<[n]>>
    return %0 : tensor<?xf32, #rabbet.shape<[n]>>
  }
  func.func private @add_4(%arg0: tensor<i64>) -> tensor<i64> attributes {rabbet.kernel} {
    %cst = arith.constant dense<1> : tensor<i64>
    %0 = tensor.empty() : tensor<i64>
    %1 = linalg.generic {indexing_maps = [#map1, #map1, #map1], iterator_types = []} ins(%arg0, %cst : tensor<i64>, tensor<i64>) outs(%0 : tensor<i64>) attrs =  {rabbet.op = "add"} {
    ^bb0(%in: i64, %in_0: i64, %out: i64):
      %2 = arith.addi %in, %in_0 : i64
      linalg.yield %2 : i64
    } -> tensor<i64>
    return %1 : tensor<i64>
  }
  func.func private @mul_5(%arg0: tensor<?xf32, #rabbet.shape<[n]>>) -> tensor<?xf32, #rabbet.shape<[n]>> attributes {rabbet.kernel} {
    %cst = arith.constant dense<5.000000e-01> : tensor<f32>
    %0 = rabbet.dim {value = n} : index
    %1 = tensor.empty(%0) : tensor<?xf32, #rabbet.shape<[n]>>
    %2 = linalg.generic {indexing_maps = [#map2, #map], iterator_types = ["parallel"]} ins(%cst : tensor<f32>) outs(%1 : tensor<?xf32, #rabbet.shape<[n]>>) attrs =  {rabbet.op = "broadcast"} {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<?xf32, #rabbet.shape<[n]>>
    %3 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel"]} ins(%arg0, %2 : tensor<?xf32, #rabbet.shape<[n]>>, tensor<?xf32, #rabbet.shape<[n]>>) outs(%1 : tensor<?xf32, #rabbet.shape<[n]>>) attrs =  {rabbet.op = "mul"} {
    ^bb0(%in: f32, %in_0: f32, %out: f32):
      %4 = arith.mulf %in, %in_0 : f32
      linalg.yield %4 : f32
    } -> tensor<?xf32, #rabbet.shape<[n]>>
    return %3 : tensor<?xf32, #rabbet.shape<[n]>>
  }
  func.func private @reduce_compare_6(%arg0: tensor<?xf32, #rabbet.shape<[n]>>) -> tensor<i1> attributes {rabbet.kernel} {
    %cst = arith.constant 0.000000e+00 : f32
    %0 = tensor.empty() : tensor<f32>
    %1 = linalg.fill ins(%cst : f32) outs(%0 : tensor<f32>) -> tensor<f32>
    %2 = linalg.generic {indexing_maps = [#map, #map2], iterator_types = ["reduction"]} ins(%arg0 : tensor<?xf32, #rabbet.shape<[n]>>) outs(%1 : tensor<f32>) attrs =  {rabbet.op = "reduce"} {
    ^bb0(%in: f32, %out: f32):
      %5 = arith.addf %out, %in : f32
      linalg.yield %5 : f32
    } -> tensor<f32>
    %cst_0 = arith.constant dense<0.000000e+00> : tensor<f32>
    %3 = tensor.empty() : tensor<i1>
    %4 = linalg.generic {indexing_maps = [#map1, #map1, #map1], iterator_types = []} ins(%2, %cst_0 : tensor<f32>, tensor<f32>) outs(%3 : tensor<i1>) attrs =  {rabbet.op = "compare"} {
    ^bb0(%in: f32, %in_1: f32, %out: i1):
      %5 = arith.cmpf ogt, %in, %in_1 : f32
      linalg.yield %5 : i1
    } -> tensor<i1>
    return %4 : tensor<i1>
  }
  func.func @control(%arg0: tensor<?xf32, #rabbet.shape<[n]>> {rabbet.name = "x"}, %arg1: tensor<i64> {rabbet.name = "k"}) -> (tensor<?xf32, #rabbet.shape<[n]>> {rabbet.name = "z"}, tensor<?xi64, #rabbet.shape<[n]>> {rabbet.name = "where"}) {
    %cst = arith.constant dense<0> : tensor<i64>
    %0 = call @reduce_compare_6(%arg0) : (tensor<?xf32, #rabbet.shape<[n]>>) -> tensor<i1>
    %extracted = tensor.extract %0[] : tensor<i1>
    %1 = scf.if %extracted -> (tensor<?xf32, #rabbet.shape<[n]>>) {
      %4:2 = func.call @sort_0(%arg0) : (tensor<?xf32, #rabbet.shape<[n]>>) -> (tensor<?xi64, #rabbet.shape<[n]>>, tensor<?xf32, #rabbet.shape<[n]>>)
      scf.yield %4#1 : tensor<?xf32, #rabbet.shape<[n]>>
    } else {
      %4 = func.call @neg_1(%arg0) : (tensor<?xf32, #rabbet.shape<[n]>>) -> tensor<?xf32, #rabbet.shape<[n]>>
      scf.yield %4 : tensor<?xf32, #rabbet.shape<[n]>>
    }
    %2:2 = scf.while (%arg2 = %cst, %arg3 = %1) : (tensor<i64>, tensor<?xf32, #rabbet.shape<[n]>>) -> (tensor<i64>, tensor<?xf32, #rabbet.shape<[n]>>) {
      %4 = func.call @compare_2(%arg2, %arg1) : (tensor<i64>, tensor<i64>) -> tensor<i1>
      %extracted_0 = tensor.extract %4[] : tensor<i1>
      scf.condition(%extracted_0) %arg2, %arg3 : tensor<i64>, tensor<?xf32, #rabbet.shape<[n]>>
    } do {
    ^bb0(%arg2: tensor<i64>, %arg3: tensor<?xf32, #rabbet.shape<[n]>>):
      %4 = func.call @scan_3(%arg3) : (tensor<?xf32, #rabbet.shape<[n]>>) -> tensor<?xf32, #rabbet.shape<[n]>>
      %5 = func.call @add_4(%arg2) : (tensor<i64>) -> tensor<i64>
      %6 = func.call @mul_5(%4) : (tensor<?xf32, #rabbet.shape<[n]>>) -> tensor<?xf32, #rabbet.shape<[n]>>
      scf.yield %5, %6 : tensor<i64>, tensor<?xf32, #rabbet.shape<[n]>>
    }
    %3:2 = call @sort_0(%arg0) : (tensor<?xf32, #rabbet.shape<[n]>>) -> (tensor<?xi64, #rabbet.shape<[n]>>, tensor<?xf32, #rabbet.shape<[n]>>)
    return %2#1, %3#0 : tensor<?xf32, #rabbet.shape<[n]>>, tensor<?xi64, #rabbet.shape<[n]>>
  }
}
