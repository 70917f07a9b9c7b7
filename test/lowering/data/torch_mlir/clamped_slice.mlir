// inputs: 3x9
module attributes {torch.debug_module_name = "ClampedSlice"} {
  ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
  func.func @forward(%arg0: tensor<3x?xf32>) -> tensor<3x?xf32> {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c2 = arith.constant 2 : index
    %c7 = arith.constant 7 : index
    %dim = tensor.dim %arg0, %c1 : tensor<3x?xf32>
    %0 = arith.cmpi slt, %dim, %c1 : index
    %1 = arith.select %0, %dim, %c1 : index
    %2 = arith.cmpi slt, %dim, %c7 : index
    %3 = arith.select %2, %dim, %c7 : index
    %4 = arith.subi %3, %1 : index
    %5 = arith.addi %4, %c1 : index
    %6 = arith.floordivsi %5, %c2 : index
    %7 = arith.cmpi slt, %6, %c0 : index
    %8 = arith.select %7, %c0, %6 : index
    %extracted_slice = tensor.extract_slice %arg0[0, %1] [3, %8] [1, 2] : tensor<3x?xf32> to tensor<3x?xf32>
    return %extracted_slice : tensor<3x?xf32>
  }
}
