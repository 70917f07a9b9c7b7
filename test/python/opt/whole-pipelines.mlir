// RUN: rabbet-opt %s --rabbet-lower-to-llvm | FileCheck %s --check-prefix=LLVM
// RUN: rabbet-opt %s --rabbet-lower-to-nvvm=arch=sm_90 | FileCheck %s --check-prefix=NVVM
//
// They resume from the phase that the text is in.
// RUN: rabbet-opt %s --rabbet-lower=to=linalg | rabbet-opt --rabbet-lower=to=kernels \
// RUN:   | rabbet-opt --rabbet-lower-to-llvm | FileCheck %s --check-prefix=LLVM
//
// And from where passes that were named one by one have left it.
// RUN: rabbet-opt %s --convert-rabbet-to-linalg --canonicalize --rabbet-lower-to-nvvm \
// RUN:   | FileCheck %s --check-prefix=NVVM
// RUN: rabbet-opt %s --convert-rabbet-to-linalg --rabbet-fuse-kernels --rabbet-lower-to-llvm \
// RUN:   | FileCheck %s --check-prefix=LLVM

// LLVM: rabbet.phase = "llvm"
// LLVM: llvm.fmul
// NVVM: rabbet.phase = "nvvm"
// NVVM: nvvm.kernel
func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {
  %0 = rabbet.mul %x, %x : tensor<64xf32>
  return %0 : tensor<64xf32>
}
