"""Operations that create a model or derive a new one: fitting, refitting, updating and condensing."""
