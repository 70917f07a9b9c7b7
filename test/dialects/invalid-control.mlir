// RUN: rabbet-opt %s --split-input-file --verify-diagnostics

// Branches, loops and checks.

func.func @no_yield(%p: tensor<i1>, %a: tensor<2xf32>) {
  // expected-error @+1 {{[region.block] it needs two regions that yield}}
  %0 = rabbet.cond %p : tensor<i1> {
    rabbet.yield %a : tensor<2xf32>
  } else {
    %1 = rabbet.neg %a : tensor<2xf32>
  }
  return
}

// -----

func.func @vector_predicate(%p: tensor<1xi1>, %a: tensor<2xf32>) {
  // expected-error @+1 {{[region.predicate] the predicate has shape [1]}}
  %0 = rabbet.cond %p : tensor<1xi1> {
    rabbet.yield %a : tensor<2xf32>
  } else {
    rabbet.yield %a : tensor<2xf32>
  }
  return
}

// -----

func.func @integer_predicate(%p: tensor<i32>, %a: tensor<2xf32>) {
  // expected-error @+1 {{[region.predicate-dtype] the predicate is i32, not bool}}
  %0 = rabbet.cond %p : tensor<i32> {
    rabbet.yield %a : tensor<2xf32>
  } else {
    rabbet.yield %a : tensor<2xf32>
  }
  return
}

// -----

func.func @branches_differ(%p: tensor<i1>, %a: tensor<2xf32>, %b: tensor<3xf32>) {
  // expected-error @+1 {{[cond.branches] one branch gives (tensor<2xf32>), and the other (tensor<3xf32>)}}
  %0 = rabbet.cond %p : tensor<i1> {
    rabbet.yield %a : tensor<2xf32>
  } else {
    rabbet.yield %b : tensor<3xf32>
  }
  return
}

// -----

func.func @one_branch_gives_nothing(%p: tensor<i1>, %a: tensor<2xf32>) {
  // expected-error @+1 {{[cond.branches] one branch gives (tensor<2xf32>), and the other ()}}
  %0 = rabbet.cond %p : tensor<i1> {
    rabbet.yield %a : tensor<2xf32>
  } else {
    rabbet.yield
  }
  return
}

// -----

func.func @branch_dtypes_differ(%p: tensor<i1>, %a: tensor<2xf32>, %b: tensor<2xf16>) {
  // expected-error @+1 {{[cond.branches-dtype] one branch gives (tensor<2xf32>), and the other (tensor<2xf16>)}}
  %0 = rabbet.cond %p : tensor<i1> {
    rabbet.yield %a : tensor<2xf32>
  } else {
    rabbet.yield %b : tensor<2xf16>
  }
  return
}

// -----

func.func @less_precise_argument(%p: tensor<i1>, %a: tensor<2xf32>) {
  // expected-error @+1 {{[region.arguments] a region takes (tensor<?xf32>), but is given (tensor<2xf32>)}}
  %0 = rabbet.while_loop %a : tensor<2xf32> {
  ^bb0(%x: tensor<?xf32>):
    rabbet.yield %p : tensor<i1>
  } do {
  ^bb0(%x: tensor<2xf32>):
    rabbet.yield %x : tensor<2xf32>
  }
  return
}

// -----

func.func @condition_passes_values_on(%p: tensor<i1>, %a: tensor<2xf32>) {
  // expected-error @+1 {{[while_loop.condition] the condition gives (tensor<i1>, tensor<2xf32>)}}
  %0 = rabbet.while_loop %a : tensor<2xf32> {
  ^bb0(%x: tensor<2xf32>):
    rabbet.yield %p, %x : tensor<i1>, tensor<2xf32>
  } do {
  ^bb0(%x: tensor<2xf32>):
    rabbet.yield %x : tensor<2xf32>
  }
  return
}

// -----

func.func @condition_is_not_bool(%p: tensor<i1>, %a: tensor<2xf32>) {
  // expected-error @+1 {{[region.predicate-dtype] the predicate is f32, not bool}}
  %0 = rabbet.while_loop %a : tensor<2xf32> {
  ^bb0(%x: tensor<2xf32>):
    rabbet.yield %x : tensor<2xf32>
  } do {
  ^bb0(%x: tensor<2xf32>):
    rabbet.yield %x : tensor<2xf32>
  }
  return
}

// -----

func.func @carried_value_grows(%p: tensor<i1>, %a: tensor<2xf32>, %b: tensor<3xf32>) {
  // expected-error @+1 {{[while_loop.carried] the body takes (tensor<2xf32>), but gives (tensor<3xf32>)}}
  %0 = rabbet.while_loop %a : tensor<2xf32> {
  ^bb0(%x: tensor<2xf32>):
    rabbet.yield %p : tensor<i1>
  } do {
  ^bb0(%x: tensor<2xf32>):
    rabbet.yield %b : tensor<3xf32>
  }
  return
}

// -----

func.func @carried_dtype_changes(%p: tensor<i1>, %a: tensor<2xf32>, %b: tensor<2xf16>) {
  // expected-error @+1 {{[while_loop.carried-dtype] the body takes (tensor<2xf32>), but gives (tensor<2xf16>)}}
  %0 = rabbet.while_loop %a : tensor<2xf32> {
  ^bb0(%x: tensor<2xf32>):
    rabbet.yield %p : tensor<i1>
  } do {
  ^bb0(%x: tensor<2xf32>):
    rabbet.yield %b : tensor<2xf16>
  }
  return
}

// -----

func.func @yield_from_function() {
  // expected-error @+1 {{expects parent op to be one of 'rabbet.cond, rabbet.while_loop, rabbet.kernel'}}
  rabbet.yield
}

// -----

func.func @nested_33_deep(%p: tensor<i1>) {
  rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> {
  rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> {
  rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> {
  rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> {
  rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> {
  rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> {
  rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> {
  rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> { rabbet.cond %p : tensor<i1> {
  // expected-error @+1 {{[region.depth] regions nest more than 32 deep}}
  rabbet.cond %p : tensor<i1> { rabbet.yield } else { rabbet.yield }
  rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield }
  rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield }
  rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield }
  rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield }
  rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield }
  rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield }
  rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield }
  rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield } rabbet.yield } else { rabbet.yield }
  return
}

// -----

func.func @bind_of_vector(%a: tensor<1xi64>) {
  // expected-error @+1 {{[scalar.rank] it takes one number, not the shape [1]}}
  rabbet.bind %a {symbol = "n"} : tensor<1xi64>
  return
}

// -----

func.func @narrow_index(%a: tensor<i32>) {
  // expected-error @+1 {{[scalar.dtype] it takes i64, not i32}}
  rabbet.check_index %a {bound = 4} : tensor<i32>
  return
}

// -----

func.func @nameless_symbol(%a: tensor<i64>) {
  // expected-error @+1 {{[bind.name] the symbol is empty, or is not UTF-8}}
  rabbet.bind %a {symbol = ""} : tensor<i64>
  return
}

// -----

func.func @strict_requirement() {
  // expected-error @+1 {{[op.choice] there is no predicate "lt"}}
  rabbet.require {lhs = 1, rhs = 2, predicate = "lt", message = ""}
  return
}
