// inputs: 2x3x10x10 8x3x3x3 8
module attributes {torch.debug_module_name = "ConvBiasPool"} {
  ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
  func.func @forward(%arg0: tensor<2x3x10x10xf32>, %arg1: tensor<8x3x3x3xf32>, %arg2: tensor<8xf32>) -> tensor<2x8x5x5xf32> {
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 0xFF800000 : f32
    %padded = tensor.pad %arg0 low[0, 0, 1, 1] high[0, 0, 1, 1] {
    ^bb0(%arg3: index, %arg4: index, %arg5: index, %arg6: index):
      tensor.yield %cst : f32
    } : tensor<2x3x10x10xf32> to tensor<2x3x12x12xf32>
    %0 = tensor.empty() : tensor<2x8x10x10xf32>
    %broadcasted = linalg.broadcast ins(%arg2 : tensor<8xf32>) outs(%0 : tensor<2x8x10x10xf32>) dimensions = [0, 2, 3]
    %1 = linalg.conv_2d_nchw_fchw {dilations = dense<1> : vector<2xi64>, strides = dense<1> : vector<2xi64>} ins(%padded, %arg1 : tensor<2x3x12x12xf32>, tensor<8x3x3x3xf32>) outs(%broadcasted : tensor<2x8x10x10xf32>) -> tensor<2x8x10x10xf32>
    %padded_1 = tensor.pad %1 low[0, 0, 1, 1] high[0, 0, 1, 1] {
    ^bb0(%arg3: index, %arg4: index, %arg5: index, %arg6: index):
      tensor.yield %cst_0 : f32
    } : tensor<2x8x10x10xf32> to tensor<2x8x12x12xf32>
    %2 = tensor.empty() : tensor<2x8x5x5xf32>
    %3 = linalg.fill ins(%cst_0 : f32) outs(%2 : tensor<2x8x5x5xf32>) -> tensor<2x8x5x5xf32>
    %4 = tensor.empty() : tensor<3x3xf32>
    %5 = linalg.pooling_nchw_max {dilations = dense<1> : vector<2xi64>, strides = dense<2> : vector<2xi64>} ins(%padded_1, %4 : tensor<2x8x12x12xf32>, tensor<3x3xf32>) outs(%3 : tensor<2x8x5x5xf32>) -> tensor<2x8x5x5xf32>
    return %5 : tensor<2x8x5x5xf32>
  }
}
