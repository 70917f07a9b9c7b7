// RUN: rabbet-opt %s --split-input-file --verify-diagnostics

rabbet.allow_tf32
// expected-error @below {{[module.once] the module has another}}
rabbet.allow_tf32

// -----

// expected-error @below {{[attribute.field] in #rabbet.points, lanes must be a power of two from 1 to 8}}
#schedule = #rabbet.points<lanes = 3>

// -----

// expected-error @below {{[attribute.field] in #rabbet.warpgroup_tiles, tile must be a list of 2}}
#schedule = #rabbet.warpgroup_tiles<tile = [64], stages = 2, split_k = 1>

// -----

// expected-error @below {{[attribute.field] in #rabbet.packing, shape and strides must have one length}}
#packing = #rabbet.packing<start = 0, shape = [4], strides = [], outer = 0, panel = 2, group = 1, winograd = 0>

// -----

!t = tensor<4xf32>
// expected-error @below {{'schedule' failed to satisfy constraint: a schedule}}
rabbet.kernel @k(%x: !t) -> !t attributes {schedule = "fast"} {
  rabbet.yield %x : !t
}

// -----

!t = tensor<4xf32>
// expected-error @below {{[kernel.name] "two words" cannot}}
rabbet.kernel @"two words"(%x: !t) -> !t attributes {} {
  rabbet.yield %x : !t
}

// -----

!t = tensor<4xf32>
// expected-error @below {{[kernel.yield] it does not yield (tensor<2xf32>)}}
rabbet.kernel @k(%x: !t) -> tensor<2xf32> {
  rabbet.yield %x : !t
}

// -----

!t = tensor<4xf32>
// expected-error @below {{[kernel.emitted] it has a body}}
rabbet.kernel @k(%x: !t) -> !t attributes {threads = 32} {
  rabbet.yield %x : !t
}

// -----

!t = tensor<4xf32>
// expected-error @below {{[kernel.emitted] with no body}}
rabbet.kernel @k(!t) -> !t attributes {schedule = #rabbet.serial_rows,
    grid = #rabbet.shape<[1]>, scratch = #rabbet.extent<0>, extents = #rabbet.shape<[]>}

// -----

!t = tensor<4xf32>
// expected-error @below {{[kernel.argument] there is no argument 1}}
rabbet.kernel @k(%x: !t) -> !t attributes {constants = array<i64: 1>} {
  rabbet.yield %x : !t
}

// -----

!t = tensor<4xf32>
// expected-error @below {{[kernel.argument] an entry of packings}}
rabbet.kernel @k(%x: !t) -> !t attributes {
    packings = {arg0 = #rabbet.packing<start = 0, shape = [4], strides = [1], outer = 0, panel = 2, group = 1, winograd = 0>}} {
  rabbet.yield %x : !t
}

// -----

!t = tensor<4xf32>
// expected-error @below {{[packing.bounds] a packing reads beyond}}
rabbet.kernel @k(%x: !t) -> !t attributes {constants = array<i64: 0>,
    packings = {arg0 = #rabbet.packing<start = 0, shape = [4], strides = [2], outer = 0, panel = 2, group = 1, winograd = 0>}} {
  rabbet.yield %x : !t
}

// -----

!t = tensor<4xf32>
func.func @main(%x: !t) {
  // expected-error @below {{[launch.kernel] there is no kernel "main"}}
  %0 = rabbet.launch @main(%x) : (!t) -> !t
  return
}

// -----

!t = tensor<4xf32>
rabbet.kernel @k(!t) -> !t attributes {
    grid = #rabbet.shape<[1]>, scratch = #rabbet.extent<0>, extents = #rabbet.shape<[]>}
func.func @main(%x: tensor<5xf32>) {
  // expected-error @below {{[launch.signature] the kernel takes}}
  %0 = rabbet.launch @k(%x) : (tensor<5xf32>) -> !t
  return
}

// -----

!t = tensor<4xf32>
rabbet.kernel @k(!t) -> !t attributes {
    grid = #rabbet.shape<[1]>, scratch = #rabbet.extent<0>, extents = #rabbet.shape<[]>}
func.func @main(%x: !t) {
  // expected-error @below {{[launch.signature-dtype] the kernel gives}}
  %0 = rabbet.launch @k(%x) : (!t) -> tensor<4xf16>
  return
}

// -----

!t = tensor<4xf32>
!b = !rabbet.buffer<tensor<4xf32>>
rabbet.kernel @k(!t) -> !t attributes {
    grid = #rabbet.shape<[1]>, scratch = #rabbet.extent<0>, extents = #rabbet.shape<[]>}
func.func @main(%x: !b) {
  // expected-error @below {{[launch.signature] it mixes tensors and buffers}}
  %0 = rabbet.launch @k(%x) : (!b) -> !t
  return
}

// -----

!t = tensor<4xf32>
rabbet.kernel @k(!t) -> !t attributes {constants = array<i64: 0>,
    grid = #rabbet.shape<[1]>, scratch = #rabbet.extent<0>, extents = #rabbet.shape<[]>}
func.func @main(%x: !t) {
  // expected-error @below {{[launch.constant] operand 0 is not a constant}}
  %0 = rabbet.launch @k(%x) : (!t) -> !t
  return
}

// -----

!t = tensor<4xf32>
!b = !rabbet.buffer<tensor<4xf32>>
rabbet.kernel @k(!t) -> !t attributes {
    grid = #rabbet.shape<[1]>, scratch = #rabbet.extent<0>, extents = #rabbet.shape<[]>}
func.func @main() {
  %w = rabbet.weight(dense<1.0> : !t) {
    packing = #rabbet.packing<start = 0, shape = [4], strides = [1], outer = 0, panel = 2, group = 1, winograd = 0>} : !b
  %y = rabbet.slot 0 : !b
  // expected-error @below {{[launch.constant] operand 0 is not packed as}}
  rabbet.launch @k(%w) outs(%y : !b) : (!b) -> ()
  return
}

// -----

!t = tensor<4xf32>
rabbet.kernel @k(!t) -> !t attributes {
    grid = #rabbet.shape<[1]>, scratch = #rabbet.extent<0>, extents = #rabbet.shape<[]>}
func.func @main(%x: !t) {
  // expected-error @below {{[launch.tied] result 0 cannot be in the memory of operand 1}}
  %0 = rabbet.launch @k(%x) {tied = array<i64: 1>} : (!t) -> !t
  return
}

// -----

!t = tensor<4xf32>
rabbet.kernel @k(!t) -> !t attributes {
    grid = #rabbet.shape<[1]>, scratch = #rabbet.extent<0>, extents = #rabbet.shape<[]>}
func.func @main(%x: !t) {
  // expected-error @below {{[launch.tied] the kernel's code does not allow}}
  %0 = rabbet.launch @k(%x) {tied = array<i64: 0>} : (!t) -> !t
  return
}

// -----

!t = tensor<4xf32>
!b = !rabbet.buffer<tensor<4xf32>>
rabbet.kernel @k(!t) -> !t attributes {
    grid = #rabbet.shape<[1]>, scratch = #rabbet.extent<0>, extents = #rabbet.shape<[]>}
func.func @main() {
  %x = rabbet.slot 3 : !b
  %y = rabbet.slot 3 : !b
  // expected-error @below {{[launch.overlap] result 0 is in the memory of operand 0}}
  rabbet.launch @k(%x) outs(%y : !b) : (!b) -> ()
  return
}

// -----

!b = !rabbet.buffer<tensor<4xf32>>
func.func @main(%x: !b, %y: !b) {
  // expected-error @below {{[buffer.writable] it writes to an input}}
  rabbet.copy %x to %y : !b
  return
}

// -----

!b = !rabbet.buffer<tensor<4xf32>>
func.func @main() {
  // expected-error @below {{[buffer.contents] it holds tensor<2xf32>}}
  %w = rabbet.weight(dense<1.0> : tensor<2xf32>) : !b
  return
}

// -----

rabbet.state {input = 0, output = 0}
// expected-error @below {{[state.positions] it names an argument or a result that is not there, or is taken}}
rabbet.state {input = 1, output = 0}
func.func @main(%x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xf32> {
  return %x : tensor<4xf32>
}

// -----

// expected-error @below {{[state.positions]}}
rabbet.state {input = 1, output = 0}
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  return %x : tensor<4xf32>
}

// -----

// expected-error @below {{[state.types] result 0 cannot be the next value of argument 1}}
rabbet.state {input = 1, output = 0}
func.func @main(%x: tensor<4xf32>, %y: tensor<4xi32>) -> tensor<4xf32> {
  return %x : tensor<4xf32>
}

// -----

// expected-error @below {{[state.types]}}
rabbet.state {input = 0, output = 0, buffer = 1, axis = 1, shape = #rabbet.shape<[4]>}
func.func @main(%x: tensor<4xf32>, %rows: tensor<4x1xf32>) -> tensor<4x1xf32> {
  return %rows : tensor<4x1xf32>
}
