// inputs: 1x4x6x6 6x2x3x3 6x1x2x2
module attributes {torch.debug_module_name = "GroupedAndDepthwiseConv"} {
  ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
  func.func @forward(%arg0: tensor<1x4x6x6xf32>, %arg1: tensor<6x2x3x3xf32>, %arg2: tensor<6x1x2x2xf32>) -> tensor<1x6x3x3xf32> {
    %cst = arith.constant 0.000000e+00 : f32
    %0 = tensor.empty() : tensor<1x6x4x4xf32>
    %1 = linalg.fill ins(%cst : f32) outs(%0 : tensor<1x6x4x4xf32>) -> tensor<1x6x4x4xf32>
    %expanded = tensor.expand_shape %arg0 [[0], [1, 2], [3], [4]] output_shape [1, 2, 2, 6, 6] : tensor<1x4x6x6xf32> into tensor<1x2x2x6x6xf32>
    %expanded_0 = tensor.expand_shape %arg1 [[0, 1], [2], [3], [4]] output_shape [2, 3, 2, 3, 3] : tensor<6x2x3x3xf32> into tensor<2x3x2x3x3xf32>
    %expanded_1 = tensor.expand_shape %1 [[0], [1, 2], [3], [4]] output_shape [1, 2, 3, 4, 4] : tensor<1x6x4x4xf32> into tensor<1x2x3x4x4xf32>
    %2 = linalg.conv_2d_ngchw_gfchw {dilations = dense<1> : vector<2xi64>, strides = dense<1> : vector<2xi64>} ins(%expanded, %expanded_0 : tensor<1x2x2x6x6xf32>, tensor<2x3x2x3x3xf32>) outs(%expanded_1 : tensor<1x2x3x4x4xf32>) -> tensor<1x2x3x4x4xf32>
    %collapsed = tensor.collapse_shape %2 [[0], [1, 2], [3], [4]] : tensor<1x2x3x4x4xf32> into tensor<1x6x4x4xf32>
    %3 = tensor.empty() : tensor<1x6x3x3xf32>
    %4 = linalg.fill ins(%cst : f32) outs(%3 : tensor<1x6x3x3xf32>) -> tensor<1x6x3x3xf32>
    %collapsed_2 = tensor.collapse_shape %arg2 [[0, 1], [2], [3]] : tensor<6x1x2x2xf32> into tensor<6x2x2xf32>
    %5 = linalg.depthwise_conv_2d_nchw_chw {dilations = dense<1> : vector<2xi64>, strides = dense<1> : vector<2xi64>} ins(%collapsed, %collapsed_2 : tensor<1x6x4x4xf32>, tensor<6x2x2xf32>) outs(%4 : tensor<1x6x3x3xf32>) -> tensor<1x6x3x3xf32>
    return %5 : tensor<1x6x3x3xf32>
  }
}
