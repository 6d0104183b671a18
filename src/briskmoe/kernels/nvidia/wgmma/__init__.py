"""The warp-specialized grouped GEMM, which needs `wgmma` and TMA."""
