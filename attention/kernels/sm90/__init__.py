"""Hand-scheduled sm_90a kernels: a producer warpgroup loads by TMA, and consumer warpgroups multiply."""
