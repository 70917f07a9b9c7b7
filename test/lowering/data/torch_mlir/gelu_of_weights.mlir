// inputs: 3x12
#map = affine_map<(d0, d1) -> (d0, d1)>
#map1 = affine_map<(d0, d1) -> (d1)>
module attributes {torch.debug_module_name = "GeluOfWeights"} {
  ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
  func.func @forward(%arg0: tensor<3x12xf32>) -> tensor<3x12xf32> {
    %cst = arith.constant dense_resource<torch_tensor_12_torch.float32> : tensor<12xf32>
    %cst_0 = arith.constant 1.000000e+00 : f32
    %cst_1 = arith.constant 5.000000e-01 : f32
    %cst_2 = arith.constant 1.41421354 : f32
    %0 = tensor.empty() : tensor<3x12xf32>
    %1 = linalg.generic {indexing_maps = [#map, #map1, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0, %cst : tensor<3x12xf32>, tensor<12xf32>) outs(%0 : tensor<3x12xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %2 = arith.mulf %in, %in_3 : f32
      %3 = arith.divf %2, %cst_2 : f32
      %4 = math.erf %3 : f32
      %5 = arith.addf %4, %cst_0 : f32
      %6 = arith.mulf %5, %cst_1 : f32
      %7 = arith.mulf %2, %6 : f32
      linalg.yield %7 : f32
    } -> tensor<3x12xf32>
    return %1 : tensor<3x12xf32>
  }
}

{-#
  dialect_resources: {
    builtin: {
      torch_tensor_12_torch.float32: "0x04000000000080BF5D7451BFBAE822BF2FBAE8BEE9A28BBE8C2EBABD8C2EBA3DE9A28B3E2FBAE83EBAE8223F5D74513F0000803F"
    }
  }
#-}
