from nkilib.stand_ins import Kernel, normalised, projected, result


@Kernel
def qkv(
    cores,
    *,
    input,
    fused_qkv_weights,
    bias,
    fused_norm_type,
    gamma_norm_weights,
    layer_norm_bias,
    norm_eps,
):
    batch, length, width = input.shape
    assert width <= 24_576
    assert fused_qkv_weights.shape[1] <= 4096
    if length <= 96 and batch * length <= 128:
        assert width % (128 * cores) == 0
        assert cores == 1 or batch * length <= 10 or batch * length % 2 == 0
    x = normalised(input, fused_norm_type, gamma_norm_weights, layer_norm_bias, norm_eps)
    return result(projected(x, fused_qkv_weights, bias), "qkv")
