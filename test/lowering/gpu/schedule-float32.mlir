// float32 stays on the FMA units unless TF32 is asked for. The options overrule the cost model.
// RUN: rabbet-opt %s --rabbet-lower --rabbet-schedule-gpu='tile=128x128w8 parts=1' | FileCheck %s --check-prefix=FMA
// RUN: rabbet-opt %s --rabbet-lower --rabbet-schedule-gpu='precision=tf32 parts=3' | FileCheck %s --check-prefix=TF32
// RUN: not rabbet-opt %s --rabbet-lower='to=gpu arch=sm_60' 2>&1 | FileCheck %s --check-prefix=OLD
// RUN: not rabbet-opt %s --rabbet-lower='to=gpu arch=sm_90a' --rabbet-convert-to-nvvm=arch=sm_80 2>&1 | FileCheck %s --check-prefix=OTHER
// RUN: not rabbet-opt %s --rabbet-lower --rabbet-schedule-gpu='tile=128x256w8' 2>&1 | FileCheck %s --check-prefix=UNFIT
// RUN: rabbet-opt %s --rabbet-lower --rabbet-schedule-gpu='tile=64x64w4 parts=2' -o %t.mlir
// RUN: rabbet compile %t.mlir --emit ptx | FileCheck %s --check-prefix=RESUMED

// FMA:           grid = #rabbet.shape<[4]>, {{.*}}threads = 256
// FMA-COUNT-256: math.fma
// FMA-NEXT:      scf.yield

// TF32: rabbet.launch @matmul_0_totals({{.*}}) : (tensor<3x256x256xf32>)
// TF32: nvvm.convert.float.to.tf32 {{.*}}rna
// TF32: nvvm.mma.sync {{.*}}tf32

// UNFIT: the tile 128x256w8 suits no kernel
// RESUMED: .entry matmul_0_totals
// OLD:   unknown or unsupported GPU architecture 'sm_60'
// OTHER: scheduled for sm_90a, not sm_80
!matrix = tensor<256x256xf32>
func.func @main(%a: !matrix, %b: !matrix) -> !matrix {
  %0 = rabbet.matmul %a, %b : !matrix, !matrix
  return %0 : !matrix
}
