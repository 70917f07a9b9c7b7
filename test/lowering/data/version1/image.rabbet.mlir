module {
  func.func @image(%arg0: tensor<1x3x8x8xf32> {rabbet.name = "x"}) -> (tensor<1x8x3x3xf32> {rabbet.name = "y"}, tensor<1x3x3xi64> {rabbet.name = "best"}, tensor<1x4x3x3xui8> {rabbet.name = "bytes"}, tensor<1x4x3x3xf16> {rabbet.name = "half"}) {
    %0 = rabbet.constant dense<"0x0823E9BD4D32D63EA186C0BEB9618A3D092395BEB18C963E3A40C1BFACE9243F6C736BBE7A9BB73E213DAEBE6206A43EBD4989BF3636983FC00DDABFC70585BF7252713E6A3EBB3F92668E3EB7DB7DBE5B69B6BF08DE43BE1DD5A2BC8E64D83F99431F3F51B9C3BFC0B60140BC3ECABE462461BFFDC6BC3FB2CC4BBD321CBCBE6F09603EA24A583F484B7E3FA206B0BF3ECEFF3F8565723FA426C2BEB19351BF331178BFD6ADFC3D65E425BFC8CE43BF5EAE4F3F92A8BA3E3E05CABEA7F73B3F4306AF3F75188CBF56711ABFAA4F713F7D0C383FBF23683E38CA943F864A8BBF6354BDBF6DD35DBF66F8FA3D58CC4BBFA874F9BE9C9979BF72D41EBFDE9C80BF8824BC3EFB7D4B3F03FDF5BE7C3D54BE8DBE14BF1400083F0363B63D550DCC3F6D388CBFED99B93ED752E33E9D8BB8BE7E62153F8321B8BF789A07401DC8ABBF7D786B3FF3808FBF2350933F1A01C5BE9D39223EFB7E5A3DDBE48C3FDEA1A4BE57E63DC0369342BF151F3C3E0C85E1BEFB12453F3CF6813F7E5117BEB3ACBEBF532CB13F7FA18A3F952F99BE33EE0640CE9FB2BE248D91BF499D1FBE75F6893FF3FC6FBFBEC1F93FBE8265BF0555743F"> : tensor<4x3x3x3xf32>
    %1 = rabbet.constant dense<0.000000e+00> : tensor<f32>
    %2 = rabbet.transpose %arg0 {permutation = [0, 2, 3, 1]} : (tensor<1x3x8x8xf32>) -> tensor<1x8x8x3xf32>
    %3 = rabbet.pad %2, %1 {high = [0, 1, 1, 0], interior = [0, 0, 0, 0], low = [0, 1, 1, 0]} : (tensor<1x8x8x3xf32>, tensor<f32>) -> tensor<1x10x10x3xf32>
    %4 = rabbet.conv %3, %0 {channels_last = true, dilations = [1, 1], groups = 1, strides = [1, 1]} : (tensor<1x10x10x3xf32>, tensor<4x3x3x3xf32>) -> tensor<1x8x8x4xf32>
    %5 = rabbet.broadcast %1 {shape = [1, 8, 8, 4]} : (tensor<f32>) -> tensor<1x8x8x4xf32>
    %6 = rabbet.max %4, %5 : tensor<1x8x8x4xf32>
    %7 = rabbet.constant dense<[[[[0.544462383, -0.154057056, 1.08053303], [-1.49979877, 1.35757184, -0.0636840314], [-0.542435229, 0.749174058, 1.05989897]]], [[[0.769795417, 1.99950385, 1.08072603], [1.28350663, -0.539863944, 0.106523775], [0.562982559, -0.0177422371, 0.301635236]]], [[[0.426104754, 0.844243943, -0.101608887], [-0.349799216, -0.828315675, -0.891732335], [1.17245126, -0.0845214874, 0.786944389]]], [[[-1.29736388, -1.93816805, -1.04909122], [1.14662695, 1.06807745, 0.332038611], [-0.802170157, -0.130802646, -0.297760487]]]]> : tensor<4x1x3x3xf32>
    %8 = rabbet.conv %6, %7 {channels_last = true, dilations = [1, 1], groups = 4, strides = [1, 1]} : (tensor<1x8x8x4xf32>, tensor<4x1x3x3xf32>) -> tensor<1x6x6x4xf32>
    %9 = rabbet.pool %8 {dilations = [1, 1, 1, 1], kind = "max", strides = [1, 2, 2, 1], window = [1, 2, 2, 1]} : (tensor<1x6x6x4xf32>) -> tensor<1x3x3x4xf32>
    %10 = rabbet.reverse %9 {axes = [3]} : tensor<1x3x3x4xf32>
    %11 = rabbet.concat %9, %10 {axis = 3} : (tensor<1x3x3x4xf32>, tensor<1x3x3x4xf32>) -> tensor<1x3x3x8xf32>
    %12 = rabbet.transpose %11 {permutation = [0, 3, 1, 2]} : (tensor<1x3x3x8xf32>) -> tensor<1x8x3x3xf32>
    %13 = rabbet.arg_reduce %9 {axis = 3, kind = "max"} : (tensor<1x3x3x4xf32>) -> tensor<1x3x3xi64>
    %14 = rabbet.abs %9 : tensor<1x3x3x4xf32>
    %15 = rabbet.cast %14 {dtype = ui8} : (tensor<1x3x3x4xf32>) -> tensor<1x3x3x4xui8>
    %16 = rabbet.constant dense<1> : tensor<ui8>
    %17 = rabbet.broadcast %16 {shape = [1, 3, 3, 4]} : (tensor<ui8>) -> tensor<1x3x3x4xui8>
    %18 = rabbet.add %15, %17 : tensor<1x3x3x4xui8>
    %19 = rabbet.transpose %18 {permutation = [0, 3, 1, 2]} : (tensor<1x3x3x4xui8>) -> tensor<1x4x3x3xui8>
    %20 = rabbet.cast %9 {dtype = f16} : (tensor<1x3x3x4xf32>) -> tensor<1x3x3x4xf16>
    %21 = rabbet.transpose %20 {permutation = [0, 3, 1, 2]} : (tensor<1x3x3x4xf16>) -> tensor<1x4x3x3xf16>
    return %12, %13, %19, %21 : tensor<1x8x3x3xf32>, tensor<1x3x3xi64>, tensor<1x4x3x3xui8>, tensor<1x4x3x3xf16>
  }
}
