#map = affine_map<(d0) -> (d0)>
#map1 = affine_map<(d0) -> ()>
#map2 = affine_map<() -> ()>
module attributes {rabbet.phase = "linalg"} {
  func.func @control(%arg0: tensor<?xf32, #rabbet.shape<[n]>> {rabbet.name = "x"}, %arg1: tensor<i64> {rabbet.name = "k"}) -> (tensor<?xf32, #rabbet.shape<[n]>> {rabbet.name = "z"}, tensor<?xi64, #rabbet.shape<[n]>> {rabbet.name = "where"}) {
    %cst = arith.constant 0.000000e+00 : f32
    %0 = tensor.empty() : tensor<f32>
    %1 = linalg.fill ins(%cst : f32) outs(%0 : tensor<f32>) -> tensor<f32>
    %2 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["reduction"]} ins(%arg0 : tensor<?xf32, #rabbet.shape<[n]>>) outs(%1 : tensor<f32>) attrs =  {rabbet.op = "reduce"} {
    ^bb0(%in: f32, %out: f32):
      %7 = arith.addf %out, %in : f32
      linalg.yield %7 : f32
    } -> tensor<f32>
    %cst_0 = arith.constant dense<0.000000e+00> : tensor<f32>
    %3 = tensor.empty() : tensor<i1>
    %4 = linalg.generic {indexing_maps = [#map2, #map2, #map2], iterator_types = []} ins(%2, %cst_0 : tensor<f32>, tensor<f32>) outs(%3 : tensor<i1>) attrs =  {rabbet.op = "compare"} {
    ^bb0(%in: f32, %in_2: f32, %out: i1):
      %7 = arith.cmpf ogt, %in, %in_2 : f32
      linalg.yield %7 : i1
    } -> tensor<i1>
    %extracted = tensor.extract %4[] : tensor<i1>
    %5 = scf.if %extracted -> (tensor<?xf32, #rabbet.shape<[n]>>) {
      %values_2, %indices_3 = rabbet.sort %arg0 {axis = 0, descending = false} : (tensor<?xf32, #rabbet.shape<[n]>>) -> (tensor<?xf32, #rabbet.shape<[n]>>, tensor<?xi64, #rabbet.shape<[n]>>)
      scf.yield %values_2 : tensor<?xf32, #rabbet.shape<[n]>>
    } else {
      %7 = rabbet.dim {value = n} : index
      %8 = tensor.empty(%7) : tensor<?xf32, #rabbet.shape<[n]>>
      %9 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%arg0 : tensor<?xf32, #rabbet.shape<[n]>>) outs(%8 : tensor<?xf32, #rabbet.shape<[n]>>) attrs =  {rabbet.op = "neg"} {
      ^bb0(%in: f32, %out: f32):
        %10 = arith.negf %in : f32
        linalg.yield %10 : f32
      } -> tensor<?xf32, #rabbet.shape<[n]>>
      scf.yield %9 : tensor<?xf32, #rabbet.shape<[n]>>
    }
    %cst_1 = arith.constant dense<0> : tensor<i64>
    %6:2 = scf.while (%arg2 = %cst_1, %arg3 = %5) : (tensor<i64>, tensor<?xf32, #rabbet.shape<[n]>>) -> (tensor<i64>, tensor<?xf32, #rabbet.shape<[n]>>) {
      %7 = tensor.empty() : tensor<i1>
      %8 = linalg.generic {indexing_maps = [#map2, #map2, #map2], iterator_types = []} ins(%arg2, %arg1 : tensor<i64>, tensor<i64>) outs(%7 : tensor<i1>) attrs =  {rabbet.op = "compare"} {
      ^bb0(%in: i64, %in_3: i64, %out: i1):
        %9 = arith.cmpi slt, %in, %in_3 : i64
        linalg.yield %9 : i1
      } -> tensor<i1>
      %extracted_2 = tensor.extract %8[] : tensor<i1>
      scf.condition(%extracted_2) %arg2, %arg3 : tensor<i64>, tensor<?xf32, #rabbet.shape<[n]>>
    } do {
    ^bb0(%arg2: tensor<i64>, %arg3: tensor<?xf32, #rabbet.shape<[n]>>):
      %cst_2 = arith.constant dense<1> : tensor<i64>
      %7 = tensor.empty() : tensor<i64>
      %8 = linalg.generic {indexing_maps = [#map2, #map2, #map2], iterator_types = []} ins(%arg2, %cst_2 : tensor<i64>, tensor<i64>) outs(%7 : tensor<i64>) attrs =  {rabbet.op = "add"} {
      ^bb0(%in: i64, %in_4: i64, %out: i64):
        %14 = arith.addi %in, %in_4 : i64
        linalg.yield %14 : i64
      } -> tensor<i64>
      %9 = rabbet.scan %arg3 {axis = 0, kind = "sum"} : tensor<?xf32, #rabbet.shape<[n]>>
      %cst_3 = arith.constant dense<5.000000e-01> : tensor<f32>
      %10 = rabbet.dim {value = n} : index
      %11 = tensor.empty(%10) : tensor<?xf32, #rabbet.shape<[n]>>
      %12 = linalg.generic {indexing_maps = [#map1, #map], iterator_types = ["parallel"]} ins(%cst_3 : tensor<f32>) outs(%11 : tensor<?xf32, #rabbet.shape<[n]>>) attrs =  {rabbet.op = "broadcast"} {
      ^bb0(%in: f32, %out: f32):
        linalg.yield %in : f32
      } -> tensor<?xf32, #rabbet.shape<[n]>>
      %13 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel"]} ins(%9, %12 : tensor<?xf32, #rabbet.shape<[n]>>, tensor<?xf32, #rabbet.shape<[n]>>) outs(%11 : tensor<?xf32, #rabbet.shape<[n]>>) attrs =  {rabbet.op = "mul"} {
      ^bb0(%in: f32, %in_4: f32, %out: f32):
        %14 = arith.mulf %in, %in_4 : f32
        linalg.yield %14 : f32
      } -> tensor<?xf32, #rabbet.shape<[n]>>
      scf.yield %8, %13 : tensor<i64>, tensor<?xf32, #rabbet.shape<[n]>>
    }
    %values, %indices = rabbet.sort %arg0 {axis = 0, descending = false} : (tensor<?xf32, #rabbet.shape<[n]>>) -> (tensor<?xf32, #rabbet.shape<[n]>>, tensor<?xi64, #rabbet.shape<[n]>>)
    return %6#1, %indices : tensor<?xf32, #rabbet.shape<[n]>>, tensor<?xi64, #rabbet.shape<[n]>>
  }
}
