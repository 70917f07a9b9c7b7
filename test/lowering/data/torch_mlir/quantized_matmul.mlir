// inputs: 8x32 32x16
module attributes {torch.debug_module_name = "QuantizedMatmul"} {
  ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
  func.func @forward(%arg0: tensor<8x32xi8>, %arg1: tensor<32x16xi8>) -> tensor<8x16xi32> {
    %c0_i32 = arith.constant 0 : i32
    %c3_i32 = arith.constant 3 : i32
    %c-25_i32 = arith.constant -25 : i32
    %0 = tensor.empty() : tensor<8x16xi32>
    %1 = linalg.fill ins(%c0_i32 : i32) outs(%0 : tensor<8x16xi32>) -> tensor<8x16xi32>
    %2 = linalg.quantized_matmul ins(%arg0, %arg1, %c-25_i32, %c3_i32 : tensor<8x32xi8>, tensor<32x16xi8>, i32, i32) outs(%1 : tensor<8x16xi32>) -> tensor<8x16xi32>
    return %2 : tensor<8x16xi32>
  }
}
