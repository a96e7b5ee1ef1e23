WS_CONSTANT float kSigns[] = {1, -1};
