"""From token ids to answers: the scheduler and its decode loop, the batch, sampling and stopping."""
