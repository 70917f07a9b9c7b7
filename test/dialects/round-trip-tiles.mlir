// RUN: rabbet-opt %s | rabbet-opt | FileCheck %s
// RUN: rabbet-opt %s --mlir-print-op-generic | rabbet-opt | FileCheck %s
// RUN: rabbet-opt %s --cse --canonicalize | FileCheck %s

!matrix = tensor<?x8xf32, #rabbet.shape<[n, 8]>>
!tile = tensor<?x2xf32, #rabbet.shape<[rows, 2]>>

// Upstream's passes keep the two reads of the local apart, as a write lies between them.
// CHECK:      rabbet.tiled "sums"(%{{.*}}) {updates = array<i64: 0>} : (
// CHECK:        rabbet.tiles "top", "rows" of <n> {
// CHECK-NEXT:     %[[TOTAL:.*]] = rabbet.local : !rabbet.buffer<
// CHECK-NEXT:     rabbet.steps "left", "columns" of <8> by 2 {
// CHECK-NEXT:       rabbet.read %{{.*}} at <[top, left]> by [1, 1] :
// CHECK-NEXT:       rabbet.read %[[TOTAL]] at <[0, 0]>
// CHECK:            rabbet.write %{{.*}} to %[[TOTAL]] at <[0, 0]> by [1, 1] :
// CHECK-NEXT:       rabbet.read %[[TOTAL]] at <[0, 0]>
func.func @main(%x: !matrix) -> !matrix {
  %y = rabbet.tiled "sums"(%x) {updates = array<i64: 0>} : (!matrix) -> !matrix {
  ^bb0(%in: !rabbet.buffer<!matrix>):
    rabbet.tiles "top", "rows" of <n> {
      %total = rabbet.local : !rabbet.buffer<!tile>
      rabbet.steps "left", "columns" of <8> by 2 {
        %new = rabbet.read %in at <[top, left]> by [1, 1] : !rabbet.buffer<!matrix> -> !tile
        %old = rabbet.read %total at <[0, 0]> by [1, 1] : !rabbet.buffer<!tile> -> !tile
        %sum = rabbet.add %old, %new : !tile
        rabbet.write %sum to %total at <[0, 0]> by [1, 1] : !tile to !rabbet.buffer<!tile>
        %now = rabbet.read %total at <[0, 0]> by [1, 1] : !rabbet.buffer<!tile> -> !tile
        rabbet.write %now to %in at <[top, left]> by [1, 1] : !tile to !rabbet.buffer<!matrix>
      }
    }
  }
  return %y : !matrix
}
