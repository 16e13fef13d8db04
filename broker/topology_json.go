package broker

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// ParseTopology reads a topology file, which is what encoding/json writes for a
// [Topology]. Durations are text such as "30s". A field that it does not know,
// or that is given twice, is an error.
func ParseTopology(file []byte) (Topology, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(encoding.UTF8Validator), file)
	if err != nil {
		return Topology{}, errors.New("the topology is not UTF-8 text: save it as UTF-8")
	}
	if len(bytes.TrimSpace(text)) == 0 {
		return Topology{}, errors.New("the topology is empty")
	}
	var t Topology
	err = json.Unmarshal(text, &t)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		err = fmt.Errorf("line %d is not JSON: %w", lineAt(text, syntax.Offset), err)
	}
	if err == nil {
		err = refuseRepeats(json.NewDecoder(bytes.NewReader(text)), text)
	}
	if err != nil {
		return Topology{}, err
	}
	return t, nil
}

// UnmarshalJSON refuses unknown fields, since a misspelt one would silently
// declare another queue than was meant.
func (t *Topology) UnmarshalJSON(data []byte) error {
	type fields Topology
	return decodeStrictly(data, (*fields)(t))
}

func decodeStrictly[T any](data []byte, into *T) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	decoder.UseNumber()
	err := decoder.Decode(into)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		if wrong.Field == "" {
			return fmt.Errorf("found a JSON %s in place of an object", wrong.Value)
		}
		return fmt.Errorf("field %q cannot be a JSON %s", strings.TrimPrefix(wrong.Field, "queueFields."), wrong.Value)
	}
	if err != nil {
		return errors.New(strings.TrimPrefix(err.Error(), "json: "))
	}
	return nil
}

// refuseRepeats walks one JSON value. Of two fields with the same name, as a
// merge may leave them, encoding/json keeps the last without a word.
func refuseRepeats(decoder *json.Decoder, text []byte) error {
	decoder.UseNumber()
	open, err := decoder.Token()
	if _, nested := open.(json.Delim); !nested {
		return err
	}
	seen := map[json.Token]bool{}
	for decoder.More() {
		if open == json.Delim('{') {
			name, err := decoder.Token()
			if err != nil {
				return err
			}
			if seen[name] {
				return fmt.Errorf("line %d gives the field %q a second time", lineAt(text, decoder.InputOffset()), name)
			}
			seen[name] = true
		}
		if err := refuseRepeats(decoder, text); err != nil {
			return err
		}
	}
	_, err = decoder.Token()
	return err
}

func lineAt(text []byte, offset int64) int {
	return 1 + bytes.Count(text[:max(offset-1, 0)], []byte("\n"))
}
