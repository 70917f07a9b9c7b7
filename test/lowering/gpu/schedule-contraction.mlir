// One product, on each generation's own instructions.
// RUN: rabbet-opt %s --rabbet-lower='to=gpu arch=sm_75' | FileCheck %s --check-prefix=TURING
// RUN: rabbet-opt %s --rabbet-lower='to=gpu arch=sm_80' | FileCheck %s --check-prefix=AMPERE
// RUN: rabbet-opt %s --rabbet-lower='to=gpu arch=sm_90a' | FileCheck %s --check-prefix=HOPPER
// RUN: rabbet-opt %s --rabbet-lower-to-nvvm='arch=sm_90a' | FileCheck %s --check-prefix=NVVM

// TURING-NOT: nvvm.cp.async
// TURING:     nvvm.mma.sync {{.*}}m = 16, n = 8, k = 8

// One wait and one barrier a step. Later steps' copies start before this one's arithmetic.
// AMPERE:      nvvm.cp.async.wait.group
// AMPERE-NEXT: gpu.barrier
// AMPERE:      nvvm.cp.async.shared.global {{.*}}, 16, cache = cg
// AMPERE:      nvvm.cp.async.commit.group
// AMPERE:      nvvm.ldmatrix
// AMPERE:      nvvm.mma.sync {{.*}}m = 16, n = 8, k = 16

// The device decides how many blocks share the 512 tiles. The consumers come first, then the producer.
// HOPPER:         grid = #rabbet.shape<[512]>, persistent
// HOPPER-SAME:    tensor_maps = [#rabbet.tensor_map<buffer = 0, {{.*}}box = [64, 128]
// HOPPER:         gpu.grid_dim x
// HOPPER:         nvvm.setmaxregister increase
// HOPPER:         nvvm.mbarrier.try_wait
// HOPPER-COUNT-4: nvvm.wgmma.mma_async {{.*}}m = 64, n = 256, k = 16
// HOPPER:         nvvm.wgmma.wait.group.sync.aligned 1
// HOPPER:         nvvm.cp.async.bulk.tensor.global.shared.cta
// HOPPER:         nvvm.setmaxregister decrease
// HOPPER:         nvvm.mbarrier.arrive.expect_tx
// HOPPER:         nvvm.cp.async.bulk.tensor

// NVVM: gpu.module {{.*}}#nvvm.target<chip = "sm_90a", features = "+ptx80">
// NVVM: llvm.func @matmul_cast_0({{.*}}llvm.byval = !llvm.array<128 x i8>, nvvm.grid_constant
!matrix = tensor<4096x4096xf16>
func.func @main(%a: !matrix, %b: !matrix) -> !matrix {
  %0 = rabbet.matmul %a, %b : !matrix, !matrix
  return %0 : !matrix
}
