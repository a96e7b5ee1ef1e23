from wavesmith.codegen.families.quant.reference import mxfp4_quantize_reference


def dynamic_mxfp4_quant(x):
    return mxfp4_quantize_reference(x)
