// The register tile fills each target's vector registers.
// RUN: rabbet compile %s --target cpu --arch x86-64-v3 --emit asm | FileCheck %s --check-prefix=AVX2
// RUN: rabbet compile %s --target cpu --arch sapphirerapids --emit asm | FileCheck %s --check-prefix=AVX512
// RUN: rabbet compile %s --target cpu --arch neoverse-n1 --emit asm | FileCheck %s --check-prefix=NEON
// RUN: rabbet-opt %s --rabbet-lower-to-llvm | FileCheck %s --check-prefix=LLVM

// AVX2-COUNT-48:   vfmadd231ps {{%ymm[0-9]+, %ymm[0-9]+, %ymm[0-9]+}}
// AVX512-COUNT-48: vfmadd231ps {{%zmm[0-9]+, %zmm[0-9]+, %zmm[0-9]+}}
// NEON-COUNT-48:   fmla {{v[0-9]+\.4s}}

// LLVM: llvm.func internal @matmul_0.body({{.*}}llvm.noalias
// LLVM: llvm.func @matmul_0(%{{.*}}: !llvm.ptr, %{{.*}}: i64, %{{.*}}: !llvm.ptr)
func.func @main(%a: tensor<12x64xf32>, %b: tensor<64x64xf32>) -> tensor<12x64xf32> {
  %0 = rabbet.matmul %a, %b : tensor<12x64xf32>, tensor<64x64xf32>
  return %0 : tensor<12x64xf32>
}
