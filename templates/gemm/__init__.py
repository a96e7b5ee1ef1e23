"""Matrix products with MXFP4, FP8 or 16-bit weights."""

from .linear import bf16_gemm, fp8_gemm, mxfp4_gemm

__all__ = ["bf16_gemm", "fp8_gemm", "mxfp4_gemm"]
