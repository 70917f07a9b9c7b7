// inputs: 3x4x8
#map = affine_map<(d0, d1, d2) -> (d0, d1, d2)>
module attributes {torch.debug_module_name = "RotateHalf"} {
  ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
  func.func @forward(%arg0: tensor<?x4x8xf32>) -> tensor<?x32xf32> {
    %c0 = arith.constant 0 : index
    %dim = tensor.dim %arg0, %c0 : tensor<?x4x8xf32>
    %extracted_slice = tensor.extract_slice %arg0[0, 0, 0] [%dim, 4, 4] [1, 1, 1] : tensor<?x4x8xf32> to tensor<?x4x4xf32>
    %extracted_slice_0 = tensor.extract_slice %arg0[0, 0, 4] [%dim, 4, 4] [1, 1, 1] : tensor<?x4x8xf32> to tensor<?x4x4xf32>
    %0 = tensor.empty(%dim) : tensor<?x4x4xf32>
    %1 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%extracted_slice_0 : tensor<?x4x4xf32>) outs(%0 : tensor<?x4x4xf32>) {
    ^bb0(%in: f32, %out: f32):
      %2 = arith.negf %in : f32
      linalg.yield %2 : f32
    } -> tensor<?x4x4xf32>
    %concat = tensor.concat dim(2) %1, %extracted_slice : (tensor<?x4x4xf32>, tensor<?x4x4xf32>) -> tensor<?x4x8xf32>
    %collapsed = tensor.collapse_shape %concat [[0], [1, 2]] : tensor<?x4x8xf32> into tensor<?x32xf32>
    return %collapsed : tensor<?x32xf32>
  }
}
