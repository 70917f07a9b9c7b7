module {
  func.func @control(%arg0: tensor<?xf32, #rabbet.shape<[n]>> {rabbet.name = "x"}, %arg1: tensor<i64> {rabbet.name = "k"}) -> (tensor<?xf32, #rabbet.shape<[n]>> {rabbet.name = "z"}, tensor<?xi64, #rabbet.shape<[n]>> {rabbet.name = "where"}) {
    %0 = rabbet.reduce %arg0 {axes = [0], kind = "sum"} : (tensor<?xf32, #rabbet.shape<[n]>>) -> tensor<f32>
    %1 = rabbet.constant dense<0.000000e+00> : tensor<f32>
    %2 = rabbet.compare %0, %1 {predicate = "gt"} : (tensor<f32>, tensor<f32>) -> tensor<i1>
    %3 = rabbet.cond %2 : (tensor<i1>) -> tensor<?xf32, #rabbet.shape<[n]>> {
      %values_0, %indices_1 = rabbet.sort %arg0 {axis = 0, descending = false} : (tensor<?xf32, #rabbet.shape<[n]>>) -> (tensor<?xf32, #rabbet.shape<[n]>>, tensor<?xi64, #rabbet.shape<[n]>>)
      rabbet.yield %values_0 : tensor<?xf32, #rabbet.shape<[n]>>
    } else {
      %6 = rabbet.neg %arg0 : tensor<?xf32, #rabbet.shape<[n]>>
      rabbet.yield %6 : tensor<?xf32, #rabbet.shape<[n]>>
    }
    %4 = rabbet.constant dense<0> : tensor<i64>
    %5:2 = rabbet.while_loop %4, %3 : (tensor<i64>, tensor<?xf32, #rabbet.shape<[n]>>) -> (tensor<i64>, tensor<?xf32, #rabbet.shape<[n]>>) {
    ^bb0(%arg2: tensor<i64>, %arg3: tensor<?xf32, #rabbet.shape<[n]>>):
      %6 = rabbet.compare %arg2, %arg1 {predicate = "lt"} : (tensor<i64>, tensor<i64>) -> tensor<i1>
      rabbet.yield %6 : tensor<i1>
    } do {
    ^bb0(%arg2: tensor<i64>, %arg3: tensor<?xf32, #rabbet.shape<[n]>>):
      %6 = rabbet.constant dense<1> : tensor<i64>
      %7 = rabbet.add %arg2, %6 : tensor<i64>
      %8 = rabbet.scan %arg3 {axis = 0, kind = "sum"} : tensor<?xf32, #rabbet.shape<[n]>>
      %9 = rabbet.constant dense<5.000000e-01> : tensor<f32>
      %10 = rabbet.broadcast %9 {shape = [n]} : (tensor<f32>) -> tensor<?xf32, #rabbet.shape<[n]>>
      %11 = rabbet.mul %8, %10 : tensor<?xf32, #rabbet.shape<[n]>>
      rabbet.yield %7, %11 : tensor<i64>, tensor<?xf32, #rabbet.shape<[n]>>
    }
    %values, %indices = rabbet.sort %arg0 {axis = 0, descending = false} : (tensor<?xf32, #rabbet.shape<[n]>>) -> (tensor<?xf32, #rabbet.shape<[n]>>, tensor<?xi64, #rabbet.shape<[n]>>)
    return %5#1, %indices : tensor<?xf32, #rabbet.shape<[n]>>, tensor<?xi64, #rabbet.shape<[n]>>
  }
}
