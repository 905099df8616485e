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

# Inside a list of messages
ROLE = ("role", "from")
CONTENT = ("content", "value")
TRAINED = ("loss", "weight", "train", "training", "loss_scale")  # false or 0 makes an answer context
USER_SAYS = ("human", "user", *ASKS)  # where one entry holds a whole exchange
ASSISTANT_SAYS = ("assistant", "gpt", "bot", *ANSWERS)

# Multiple choice
STEMS = ("question", *QUESTIONS, "question_stem", "stem", "题目", "题干", "ctx", "ctx_a", "input")
OPTION_LISTS = ("choices", "options", "endings", "选项")
OPTION_PREFIXES = ("", "option", "choice", "answer", "ending", "选项")  # as in A, option_a and choice1
RIGHT_OPTION = (
    "answer",
    "correct_answer",
    "correct",
    "target",
    "答案",
    "正确答案",
    "标准答案",
)  # its label or its text
RIGHT_LABEL = ("answerkey", "answer_key", "answer_index", "answer_idx", "gold", "label")
