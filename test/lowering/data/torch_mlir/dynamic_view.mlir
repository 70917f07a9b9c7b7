// inputs: 6x10
module attributes {torch.debug_module_name = "DynamicView"} {
  ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
  func.func @forward(%arg0: tensor<?x?xf32>) -> (tensor<?x2x?xf32>, tensor<?x4xf32>) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c2 = arith.constant 2 : index
    %c4_i64 = arith.constant 4 : i64
    %dim = tensor.dim %arg0, %c0 : tensor<?x?xf32>
    %dim_0 = tensor.dim %arg0, %c1 : tensor<?x?xf32>
    %0 = arith.divsi %dim_0, %c2 : index
    %expanded = tensor.expand_shape %arg0 [[0], [1, 2]] output_shape [%dim, 2, %0] : tensor<?x?xf32> into tensor<?x2x?xf32>
    %1 = arith.index_cast %dim : index to i64
    %2 = arith.index_cast %dim_0 : index to i64
    %3 = arith.muli %1, %2 : i64
    %4 = arith.divui %3, %c4_i64 : i64
    %from_elements = tensor.from_elements %4, %c4_i64 : tensor<2xi64>
    %reshape = tensor.reshape %arg0(%from_elements) : (tensor<?x?xf32>, tensor<2xi64>) -> tensor<?x4xf32>
    return %expanded, %reshape : tensor<?x2x?xf32>, tensor<?x4xf32>
  }
}
