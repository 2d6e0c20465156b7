"""Records a streamed answer, so that it can be continued after an interruption, or turned into a non-streamed one."""
