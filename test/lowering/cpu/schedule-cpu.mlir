// RUN: rabbet-opt %s --split-input-file --rabbet-lower='to=vector arch=x86-64-v3' | FileCheck %s

// Twelve accumulators go round the reduction loop, which LLVM is to unroll four times.
// CHECK:       #llvm.loop_unroll<count = 4
// CHECK-LABEL: func.func @matmul_0
// CHECK:         scf.for {{.*}} -> (vector<8xf32>{{((, vector<8xf32>){11})}})
// CHECK-COUNT-12:  vector.fma
// CHECK-NEXT:      scf.yield
func.func @product(%a: tensor<12x64xf32>, %b: tensor<64x32xf32>) -> tensor<12x32xf32> {
  %0 = rabbet.matmul %a, %b : tensor<12x64xf32>, tensor<64x32xf32>
  return %0 : tensor<12x32xf32>
}

// -----

// A symbolic extent is an argument. Whole vectors come first, then one masked remainder.
// CHECK-LABEL: rabbet.kernel @neg_0(
// CHECK-SAME:    extents = #rabbet.shape<[n]>
// CHECK:         vector.load {{.*}} vector<8xf32>
// CHECK:         vector.maskedload
// CHECK:         vector.maskedstore
!list = tensor<?xf32, #rabbet.shape<[n]>>
func.func @remainder(%x: !list) -> !list {
  %0 = rabbet.neg %x : !list
  return %0 : !list
}

// -----

// A softmax keeps its exponentials for the last pass: there is one polynomial, not two.
// CHECK-LABEL: func.func @softmax_0
// CHECK:         arith.shli {{.*}} vector<32xi32>
// CHECK-NOT:     arith.shli {{.*}} vector<32xi32>
func.func @softmax(%x: tensor<4x64xf32>) -> tensor<4x64xf32> {
  %0 = rabbet.softmax %x {axis = 1} : tensor<4x64xf32>
  return %0 : tensor<4x64xf32>
}
