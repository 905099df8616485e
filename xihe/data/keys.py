"""What data sets call each part of a row, in lower case. A further name for a part needs only an entry here."""

WRAPPERS = ("data", "rows", "records", "examples", "items")  # of a file that is one object, with its rows inside
LISTS = ("conversations", "messages", "conversation")
QUESTIONS = ("instruction", "prompt", "question", "questions", "query", "q", "问题", "标准问题", "问")
ASKS = (*QUESTIONS, "input")  # an input is the question if there is no other
PASSAGES = ("context", "passage")
ANSWERS = ("output", "completion", "answer", "answers", "response", "a", "答案", "标准答案", "回答", "答")
REASONING = ("reasoning_content", "reasoning", "thinking", "complex_cot", "cot", "chain_of_thought", "思考过程")
SYSTEM = ("system", "system_prompt")
TOOLS = ("tools", "functions")
MEDIA = ("images", "image", "videos", "audios")

# Preference pairs
CHOSEN = ("chosen", "preferred_output", "chosen_response", "response_chosen")
REJECTED = ("rejected", "non_preferred_output", "rejected_response", "response_rejected")
REJECTED_BESIDE_A_CHAT = ("rejected_response", "rejected_messages")  # whose own last answer is the chosen one
GOOD_OR_BAD = ("label", "kto_tag")  # of an answer that has no rival

# Inside a list of messages
ROLE = ("role", "from")
CONTENT = ("content", "value")
# False or 0 under one of these makes an answer context.
TRAINED = ("loss", "weight", "train", "training", "trainable", "loss_scale", "loss_mask", "loss_weight")
ROW_TRAINED = tuple(key for key in TRAINED if key != "weight")  # a table's weight may be in kilograms
CALL_ID = ("tool_call_id", "call_id", "tool_use_id", "id")  # on a result
USER_SAYS = ("human", "user", *ASKS)  # where one entry holds a whole exchange
ASSISTANT_SAYS = ("assistant", "gpt", "bot", *ANSWERS)

# Multiple choice
STEMS = ("question", *QUESTIONS, "question_stem", "stem", "题目", "题干", "ctx", "ctx_a", "input")
OPTION_LISTS = ("choices", "options", "endings", "选项", "option", "choice", "备选项")
OPTION_PREFIXES = ("option", "opt", "choice", "ending", "选项", "备选项")  # as in option_a, choice1 and 选项一
LETTER_PREFIXES = ("", "answer", "ans", "op", "答案")  # before a letter only: answer1 and answer2 may both be right
RIGHT_OPTION = (
    "answer",
    "correct_answer",
    "correct_option",
    "correct",
    "target",
    "答案",
    "正确答案",
    "标准答案",
)  # its label or its text
RIGHT_LABEL = ("answerkey", "answer_key", "answer_index", "answer_idx", "gold", "label", "cop")
