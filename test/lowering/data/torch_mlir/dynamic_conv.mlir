// inputs: 2x3x9x8 4x3x3x3
module attributes {torch.debug_module_name = "DynamicConv"} {
  ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
  func.func @forward(%arg0: tensor<?x?x?x?xf32>, %arg1: tensor<4x3x3x3xf32>) -> tensor<?x4x?x?xf32> {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c2 = arith.constant 2 : index
    %c3 = arith.constant 3 : index
    %c1_i64 = arith.constant 1 : i64
    %c2_i64 = arith.constant 2 : i64
    %cst = arith.constant 0.000000e+00 : f32
    %dim = tensor.dim %arg0, %c0 : tensor<?x?x?x?xf32>
    %dim_0 = tensor.dim %arg0, %c1 : tensor<?x?x?x?xf32>
    %dim_1 = tensor.dim %arg0, %c2 : tensor<?x?x?x?xf32>
    %dim_2 = tensor.dim %arg0, %c3 : tensor<?x?x?x?xf32>
    %0 = arith.remsi %dim_0, %c1 : index
    %1 = arith.cmpi eq, %0, %c0 : index
    cf.assert %1, "invalid: groups must divide input channel size evenly."
    %padded = tensor.pad %arg0 low[0, 0, 1, 1] high[0, 0, 1, 1] {
    ^bb0(%arg2: index, %arg3: index, %arg4: index, %arg5: index):
      tensor.yield %cst : f32
    } : tensor<?x?x?x?xf32> to tensor<?x?x?x?xf32>
    %2 = arith.index_cast %dim_1 : index to i64
    %3 = arith.subi %2, %c1_i64 : i64
    %4 = arith.floordivsi %3, %c2_i64 : i64
    %5 = arith.addi %4, %c1_i64 : i64
    %6 = arith.index_cast %5 : i64 to index
    %7 = arith.index_cast %dim_2 : index to i64
    %8 = arith.subi %7, %c1_i64 : i64
    %9 = arith.floordivsi %8, %c2_i64 : i64
    %10 = arith.addi %9, %c1_i64 : i64
    %11 = arith.index_cast %10 : i64 to index
    %12 = tensor.empty(%dim, %6, %11) : tensor<?x4x?x?xf32>
    %13 = linalg.fill ins(%cst : f32) outs(%12 : tensor<?x4x?x?xf32>) -> tensor<?x4x?x?xf32>
    %14 = linalg.conv_2d_nchw_fchw {dilations = dense<1> : vector<2xi64>, strides = dense<2> : vector<2xi64>} ins(%padded, %arg1 : tensor<?x?x?x?xf32>, tensor<4x3x3x3xf32>) outs(%13 : tensor<?x4x?x?xf32>) -> tensor<?x4x?x?xf32>
    return %14 : tensor<?x4x?x?xf32>
  }
}
