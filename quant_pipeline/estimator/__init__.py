"""What a run would cost, found by running its real code on tensors that hold nothing."""
