// Targets and schedules
// Each is written `#rabbet.name<field = value, ...>`. The verifier holds a field to what any kernel
// could take. What depends on the kernel and the target is checked when the schedule is emitted.

// A field, and what it must be. Each is in the syntax of a builtin attribute, as Python reads it so.
class Field<string type, string text, string test = "true"> : AttrParameter<type, text> {
  string condition = test; // of the value `@`
}

defvar Flag = Field<"bool", "true or false">;

class Text<string text, string test = "true"> : Field<"::llvm::StringRef", text, test> {
  let cppStorageType = "std::string";
  let allocator = "$_dst = $_allocator.copyInto($_self);";
  let printer = "$_printer.printString($_self)";
}

class Within<int least, int most>
    : Field<"int64_t", "from " # least # " to " # most, "within(@, " # least # ", " # most # ")">;

class PowerOfTwo<int least, int most>
    : Field<"int64_t", "a power of two from " # least # " to " # most,
            "powersOfTwo(@, " # least # ", " # most # ")">;

// Of any length, if `count` is 0.
class List<int count, Field entry>
    : Field<"::llvm::ArrayRef<int64_t>",
            "a list" # !if(count, " of " # count, "") # ", each " # entry.summary,
            entry.condition # !if(count, " && @.size() == " # count, "")> {
  let cppStorageType = "::llvm::SmallVector<int64_t>";
  let allocator = "$_dst = $_allocator.copyInto($_self);";
  let parser = "parseIntegers($_parser)";
  let printer = "$_printer << '[' << $_self << ']'";
}

defvar keysOfPiece = Field<"int64_t",
    "0, or a power of two from 16 to 4096: for up to four queries, a first launch takes the keys in pieces of so many",
    "@ == 0 || powersOfTwo(@, 16, 4096)">;

def Extents : Field<"::rabbet::ShapeAttr", "a `#rabbet.shape`"> {
  let printer = "$_printer.printAttribute($_self)";
}

// The verifier is made of the fields' conditions, and then of `relation`, which is between fields.
class Rabbet_Record<string name, string keyword, dag fields, list<Trait> traits = []>
    : AttrDef<Rabbet_Dialect, name, traits> {
  string relation = "true";
  string relationText = "";

  defvar all = !range(!size(fields));
  defvar signature = !foreach(i, all,
      ", " # !getdagarg<Field>(fields, i).cppType # " " # !getdagname(fields, i));
  defvar checks = !foreach(i, all,
      "RABBET_REQUIRE(" # !subst("@", !getdagname(fields, i), !getdagarg<Field>(fields, i).condition)
      # ", \"" # !getdagname(fields, i) # " must be " # !getdagarg<Field>(fields, i).summary # "\")");

  let mnemonic = keyword;
  let parameters = fields;
  let assemblyFormat = !if(!empty(fields), "", "`<` struct(params) `>`");
  let genVerifyDecl = !not(!empty(fields));
  let extraClassDefinition = !if(!empty(fields), "",
      "LogicalResult $cppClass::verify(function_ref<InFlightDiagnostic()> emitError"
      # !interleave(signature, "") # ") {" # !interleave(checks, " ")
      # "RABBET_REQUIRE(" # relation # ", \"" # relationText # "\") return success(); }");
}

def Rabbet_IsSchedule : NativeAttrTrait<"IsSchedule"> { let cppNamespace = "::rabbet"; }

class Rabbet_Schedule<string name, string keyword, dag fields = (ins)>
    : Rabbet_Record<name, keyword, fields, [Rabbet_IsSchedule]>;

//===--- Targets ----------------------------------------------------------------------------===//

def Rabbet_CpuAttr : Rabbet_Record<"Cpu", "cpu",
    (ins Text<"LLVM's name of a CPU">:$name,
         Text<"`x86-64`, `x86-64-v2` to `x86-64-v4`, or `aarch64`">:$isa,
         Text<"`none`, or the LLVM feature that has its dot products of bytes">:$dot,
         Within<1, 65536>:$cores, Within<16384, 1073741824>:$l2_bytes)> {
  let summary = "A CPU";
  let description = [{
    Code uses only the instructions of `isa` and `dot`, is tuned for `name`, and is cut into enough tasks
    for `cores`. With more threads than that, the runtime cuts the tasks into parts.
  }];
}

def Rabbet_GpuAttr : Rabbet_Record<"Gpu", "gpu",
    (ins Text<"`sm_75` or later">:$arch, Within<1, 1024>:$sms, PowerOfTwo<32, 64>:$index_bits)> {
  let summary = "An NVIDIA GPU";
  let description = "Tiles are chosen for a chip of `sms` SMs.";
}

//===--- Memory -----------------------------------------------------------------------------===//

defvar largest = 140737488355328;

def Rabbet_PackingAttr : Rabbet_Record<"Packing", "packing",
    (ins Within<0, largest>:$start, List<0, Within<1, largest>>:$shape,
         List<0, Within<!sub(0, largest), largest>>:$strides, Within<0, 31>:$outer,
         Within<1, 1024>:$panel, PowerOfTwo<1, 8>:$group, Within<0, 4>:$winograd)> {
  let summary = "The layout in which a kernel reads a constant";
  let description = [{
    The strided view that `start`, `shape` and `strides` give is stored with its last axis cut into
    panels, as [the first `outer` axes, panels, the other axes, `panel`]. The last panel is padded
    with zeros. A `group` over 1 is how many neighbours along the last but one axis share a 32-bit
    word. Unless `winograd` is 0, the 3×3 filters follow again, transformed for patches of so many
    outputs.
  }];
  let relation = [{shape.size() == strides.size() && size_t(outer) + (group > 1) < shape.size() &&
                   (winograd == 0 || (winograd % 2 == 0 && outer == 0 && (group == 1 || group == 4) &&
                                      shape.size() == 4 && shape[0] == 3 && shape[1] == 3))}];
  let relationText = "shape and strides must have one length, which is more than outer (by 2, with a group), "
                     "and winograd must be 0, or 2 or 4 for a shape of [3, 3, channels, outputs]";
}

def Rabbet_TensorMapAttr : Rabbet_Record<"TensorMap", "tensor_map",
    (ins Within<0, 65535>:$buffer,
         Text<"`uint8`, `float16`, `bfloat16` or `tfloat32`",
              [{@ == "uint8" || @ == "float16" || @ == "bfloat16" || @ == "tfloat32"}]>:$dtype,
         Extents:$dims, Extents:$strides, List<0, Within<1, 256>>:$box,
         PowerOfTwo<32, 128>:$swizzle)> {
  let summary = "A TMA descriptor of `buffer`, among the kernel's arguments and then its results";
  let description = "Dimensions are innermost first. `strides` and `swizzle` are in bytes.";
  let relation = [{box.size() <= 5 && dims.getExtents().size() == box.size() &&
                   strides.getExtents().size() + 1 == box.size()}];
  let relationText = "dims and box must have 1 to 5 entries, and strides one fewer";
}

//===--- Schedules for the CPU --------------------------------------------------------------===//

defvar axis = Within<0, 31>;
defvar cpuLanes = PowerOfTwo<1, 64>;
defvar registerTile = (ins Within<1, 14>:$rows, Within<1, 4>:$vectors, PowerOfTwo<1, 16>:$lanes);

def Rabbet_VectorLoopsAttr : Rabbet_Schedule<"VectorLoops", "vector_loops",
    (ins List<2, Within<0, 64>>:$loops, cpuLanes:$lanes)> {
  let summary = "CPU: plain loops, for any kernel of linalg ops";
  let description = [{
    `lanes` run along the loops from `loops[0]` to before `loops[1]`, taken as one. If a last loop
    of up to four follows, as an image's channels do, its points are interleaved in registers.
  }];
}

def Rabbet_TransposeTilesAttr : Rabbet_Schedule<"TransposeTiles", "transpose_tiles",
    (ins axis:$axis, Within<1, 1024>:$rows)> {
  let summary = "CPU: a transposition in registers, that reads along `axis`, at least `rows` at a time";
}

def Rabbet_RegisterTilesAttr : Rabbet_Schedule<"RegisterTiles", "register_tiles", registerTile> {
  let summary = "CPU: a contraction, with `rows` by `vectors` accumulators of `lanes` each";
}

def Rabbet_WinogradAttr : Rabbet_Schedule<"Winograd", "winograd",
    !con((ins PowerOfTwo<2, 4>:$outputs), registerTile)> {
  let summary = "CPU: a 3×3 convolution, by patches of `outputs` squared, in register tiles";
}

def Rabbet_DepthwiseAttr : Rabbet_Schedule<"Depthwise", "depthwise", (ins cpuLanes:$channels)> {
  let summary = "CPU: a depthwise convolution, with so many `channels` to a task";
}

def Rabbet_AttentionBlocksAttr : Rabbet_Schedule<"AttentionBlocks", "attention_blocks",
    (ins Within<1, 4096>:$queries, PowerOfTwo<64, 4096>:$keys, keysOfPiece:$split_keys)> {
  let summary = "CPU: attention with an online softmax, on so many `queries` and `keys` at a time";
}

def Rabbet_AxisLoopsAttr : Rabbet_Schedule<"AxisLoops", "axis_loops", (ins cpuLanes:$lanes)> {
  let summary = "CPU: an op that goes along rows in order, with `lanes` across the axes after its own";
}

defvar tileSizes = List<0, Within<1, 65536>>;

def Rabbet_TaskTilesAttr : Rabbet_Schedule<"TaskTiles", "task_tiles", (ins tileSizes:$sizes)> {
  let summary = "CPU: a `tiled`, with a task for each of its parallel tiles";
  let description = "`sizes` are for the loops that have no `step`, in order.";
}

//===--- Schedules for the GPU --------------------------------------------------------------===//

defvar gpuLanes = PowerOfTwo<1, 8>;
defvar ring = (ins Within<2, 8>:$stages, Within<1, 1024>:$split_k);

def Rabbet_PointsAttr : Rabbet_Schedule<"Points", "points", (ins gpuLanes:$lanes)> {
  let summary = "GPU: a thread for each `lanes` points, for any kernel of linalg ops";
}

def Rabbet_PatchesAttr : Rabbet_Schedule<"Patches", "patches", (ins axis:$axis, gpuLanes:$lanes)> {
  let summary = "GPU: a transposition that reads along `axis`, with a 2-D patch to a warp";
}

def Rabbet_GroupReductionAttr : Rabbet_Schedule<"GroupReduction", "group_reduction",
    (ins Flag:$along, gpuLanes:$lanes, PowerOfTwo<1, 512>:$threads, Within<1, 1048576>:$split_k)> {
  let summary = "GPU: a reduction, with a group of `threads` for each point of the result";
  let description = [{
    Lanes and neighbouring threads run `along` the reduction, or else across it. With `split_k` over
    1, the reduction is cut into so many pieces, and a second launch combines them.
  }];
}

def Rabbet_WarpTilesAttr : Rabbet_Schedule<"WarpTiles", "warp_tiles",
    !con((ins List<3, PowerOfTwo<8, 256>>:$tile, List<2, PowerOfTwo<1, 8>>:$warps), ring)> {
  let summary = "GPU: a contraction by FMA or `mma.sync`, from a ring of `stages` in shared memory";
  let description = "A block's `tile` is rows, columns and depth. Its `warps` are down and across.";
}

def Teams : Within<1, 2> {
  let defaultValue = "1";
}

def StoreBuffers : Within<0, 2> {
  let defaultValue = "0";
}

def Rabbet_WarpgroupTilesAttr : Rabbet_Schedule<"WarpgroupTiles", "warpgroup_tiles",
    !con((ins List<2, PowerOfTwo<64, 256>>:$tile), ring, (ins Teams:$teams, StoreBuffers:$store_buffers))> {
  let summary = "GPU: a contraction by TMA and `wgmma`, on a persistent grid";
  let description = [{
    With two `teams`, each is a warpgroup that takes every other tile. One multiplies while the other
    runs its epilogue. With `store_buffers`, TMA stores the result, from so many buffers for each warp.
  }];
}

def Rabbet_AttentionTilesAttr : Rabbet_Schedule<"AttentionTiles", "attention_tiles",
    (ins PowerOfTwo<1, 4>:$warps, PowerOfTwo<16, 32>:$queries, PowerOfTwo<16, 64>:$keys,
         keysOfPiece:$split_keys)> {
  let summary = "GPU: attention with an online softmax: `queries` to a warp, and `keys` to a step";
}

def Rabbet_WarpgroupAttentionAttr : Rabbet_Schedule<"WarpgroupAttention", "warpgroup_attention",
    (ins Within<1, 3>:$consumers, PowerOfTwo<64, 128>:$keys)> {
  let summary = "GPU: attention by TMA and `wgmma`: 64 queries to each of `consumers`, and `keys` to a step";
}

def Rabbet_AttentionByRowsAttr : Rabbet_Schedule<"AttentionByRows", "attention_by_rows"> {
  let summary = "GPU: any attention, with a warp for each query";
}

def Rabbet_SerialRowsAttr : Rabbet_Schedule<"SerialRows", "serial_rows"> {
  let summary = "GPU: any scan, compaction, sort or scatter, with a thread for each row";
}

def Rabbet_BlockScanAttr : Rabbet_Schedule<"BlockScan", "block_scan",
    (ins PowerOfTwo<32, 512>:$threads)> {
  let summary = "GPU: a scan or a compaction, with a block of `threads` for each row";
}

def Rabbet_BitonicSortAttr : Rabbet_Schedule<"BitonicSort", "bitonic_sort",
    (ins PowerOfTwo<32, 512>:$threads)> {
  let summary = "GPU: a sort, with a block of `threads` for each row";
}

def Rabbet_BlockSuppressionAttr : Rabbet_Schedule<"BlockSuppression", "block_suppression",
    (ins PowerOfTwo<32, 512>:$threads)> {
  let summary = "GPU: a suppression, with a block of `threads` for each row";
}

def Rabbet_OwnedScatterAttr : Rabbet_Schedule<"OwnedScatter", "owned_scatter",
    (ins PowerOfTwo<1, 1048576>:$owners)> {
  let summary = "GPU: a scatter, each of whose rows is shared among so many `owners`";
}

def Rabbet_BlockTilesAttr : Rabbet_Schedule<"BlockTiles", "block_tiles",
    (ins tileSizes:$sizes, PowerOfTwo<1, 16>:$warps, Within<1, 4>:$stages, Flag:$recompute,
         Within<0, 65536>:$longest)> {
  let summary = "GPU: a `tiled`, with a block of `warps` for each of its parallel tiles";
  let description = [{
    `sizes` are for the loops that have no `step`, in order. A loop streams the factors of its
    products through a ring of `stages`. With `recompute`, a tile that is used again is kept only if
    it must be. Shared memory has room for a free dimension of up to `longest`, which each call
    checks.
  }];
}
